"""Block-sparse layouts: their patterns, and conversions of the tensors that they describe."""

import pytest
import torch

from tests.kernels.products import LAYOUT
from tiletune.kernels.blocksparse import from_bsr, from_dense, to_bsr, to_dense
from tiletune.kernels.blocksparse.layouts import make_layout, pattern_of
from tiletune.kernels.blocksparse.registered import shape_of
from tiletune.kernels.blocksparse.regrouping import alike_together
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE
from tiletune.tuner.shapes import suite_shapes

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

ONES = torch.ones(1, 32, 32, dtype=torch.bool)
WINDOW, FIRST_COLUMN = ONES.tril(2).triu(-2), torch.arange(32) == 0
EVEN = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[0, 0, 1], [0, 1, 0]]])


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        (ONES.tril(), "causal"),
        (ONES.triu(1).repeat(3, 1, 1), "causal"),
        ((WINDOW | FIRST_COLUMN).tril(), "causal"),
        (WINDOW, "banded"),
        (WINDOW.tril(), "banded"),
        (WINDOW.repeat_interleave(2, dim=2), "banded"),
        (WINDOW | FIRST_COLUMN | FIRST_COLUMN[:, None], "heavy"),
        (ONES, "random"),
        (~ONES, "random"),
        (ONES[:, :3].tril(), "random"),
    ],
)
def test_patterns_of_common_layouts(layout, pattern):
    assert pattern_of(layout) == pattern


def test_random_layouts_are_told_as_such():
    torch.manual_seed(0)
    sizes = [(16, 16), (32, 32), (8, 64), (256, 256)]
    layouts = [torch.rand(2, *size) < density for size in sizes for density in (0.1, 0.25, 0.5, 0.9) for _ in range(9)]
    assert {pattern_of(layout) for layout in layouts} == {"random"}


@pytest.mark.parametrize("suite", BLOCKSPARSE.suites)
def test_a_call_on_a_suites_inputs_looks_up_that_shape(suite):
    for shape in suite_shapes(BLOCKSPARSE, suite):
        torch.manual_seed(0)
        plan, a, b, _ = BLOCKSPARSE.make_inputs(shape, torch.device("meta"))
        found = shape_of(plan._replace(pattern=pattern_of(plan.layout)), a, b)
        # A layout has a whole number of blocks.
        assert found == {**shape, "density": round(shape["density"] * plan.layout.numel()) / plan.layout.numel()}
        assert BLOCKSPARSE.spec.bucket(found) == BLOCKSPARSE.spec.bucket(shape)


def test_a_causal_layout_of_the_triangles_density_is_the_triangle():
    assert torch.equal(make_layout("causal", 32, 32, 33 / 64), ONES.tril())


def test_dense_round_trip_and_gradient(device):
    dense = torch.randn(2, 2, 32, 48, device=device)
    dense[:, 0, 16:] = torch.nan
    sparse = from_dense(dense.requires_grad_(), LAYOUT, 16)
    assert torch.equal(sparse[:, 1], dense[:, 0, :16, 32:])
    assert torch.equal(sparse[:, 5], dense[:, 1, 16:, 16:32])
    back, mask = to_dense(sparse, LAYOUT), LAYOUT.repeat_interleave(16, 1).repeat_interleave(16, 2).to(device)
    assert torch.equal(back, torch.where(mask == 1, dense, 0))
    assert torch.equal(torch.autograd.grad(back.sum(), dense)[0], mask.expand_as(dense).float())


@pytest.mark.parametrize("layout", [EVEN, 0 * EVEN, LAYOUT[:1]], ids=["heads", "empty", "one"])
def test_bsr_round_trip(device, layout):
    sparse = torch.randn(3, int(layout.sum()), 16, 16, device=device).mT
    bsr = to_bsr(sparse, layout)
    torch.sparse_bsr_tensor(bsr.crow_indices(), bsr.col_indices(), bsr.values(), bsr.shape, check_invariants=True)
    assert torch.equal(bsr.to_dense(), to_dense(sparse, layout))
    torch.testing.assert_close(from_bsr(bsr), (sparse, layout == 1), rtol=0, atol=0)


def test_torchs_own_bsr_tensors_of_two_and_three_dimensions(device):
    dense = to_dense(torch.randn(1, 4, 16, 16, device=device), EVEN)
    assert torch.equal(to_dense(*from_bsr(dense[0].to_sparse_bsr(16))), dense)
    assert torch.equal(to_dense(*from_bsr(dense[0, 1].to_sparse_bsr(16))), dense[:, 1:])


def test_what_cannot_be_converted_is_named():
    sparse, dense = torch.ones(1, 6, 16, 16), to_dense(torch.ones(1, 4, 16, 16), EVEN)
    unsorted = torch.sparse_bsr_tensor([0, 2], [1, 0], sparse[0, :2], (16, 32), check_invariants=False)
    for function, arguments, message in [
        (to_bsr, (sparse, LAYOUT), "from 2 to 4"),
        (to_dense, (sparse, EVEN), "nnz = 4"),
        (to_dense, (sparse[..., :8], LAYOUT), "block, block"),
        (to_dense, (unsorted, LAYOUT), "ordinary tensor"),
        (from_dense, (dense[0], LAYOUT, 16), r"\[batch, 2, 32, 48\]"),
        (from_dense, (dense, LAYOUT, 8), "block must be"),
        (from_bsr, (dense,), "sparse_bsr"),
        (from_bsr, (dense[0, 0].to_sparse_bsr((16, 8)),), "square"),
        (from_bsr, (dense[0, 0].to_sparse_bsr(8),), "block must be"),
        (from_bsr, (dense.transpose(0, 1).to_sparse_bsr(16),), "same layout"),
        (from_bsr, (unsorted,), "ascending"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            function(*arguments)


@pytest.mark.parametrize(("rows", "together"), [(6, 2), (131, 2), (64, 4), (134, 4)])
def test_regrouping_keeps_every_row_and_brings_equal_ones_together(rows, together):
    torch.manual_seed(rows)
    kinds = torch.arange(rows) % 2
    layout = torch.stack([torch.eye(2, 9).bool()[kinds], torch.rand(rows, 9) < 0.3])
    order, padded = alike_together(layout, together), -(-rows // together) * together
    assert order.sort().values.tolist() == [[*range(padded)]] * 2
    mixed = sum(len({row % 2 for row in group if row < rows}) > 1 for group in order[0].view(-1, together).tolist())
    assert mixed <= (rows % (2 * together) > 0)
