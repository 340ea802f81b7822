import itertools

import pytest
import torch

from tests.kernels.common import poisoned, rounding, sample_configs
from tiletune.kernels.blocksparse import matmul
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE

MODES = ["sdd", "dsd", "dds"]
# Two heads, with an empty row, an empty column and a full row.
LAYOUT = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[1, 1, 1], [0, 1, 0]]])


def blocks_of(layout, block):
    for head, row, column in layout.nonzero().tolist():
        yield slice(None), head, slice(row * block, (row + 1) * block), slice(column * block, (column + 1) * block)


def make(mode, transposes=(False,) * 3, layout=LAYOUT, block=16, free=20, dtype=torch.float32, *, device, batch=2):
    """An operator, operands and the expected result, which does not rely on the package's own reference."""
    trans_a, trans_b, trans_c = transposes
    heads, stored = len(layout), (layout.shape[1] * block, layout.shape[2] * block)
    first, second = stored[::-1] if transposes[{"sdd": 2, "dsd": 0, "dds": 1}[mode]] else stored
    m, k, n = {"sdd": (first, free, second), "dsd": (first, second, free), "dds": (free, first, second)}[mode]
    a = torch.randn(batch, heads, *((k, m) if trans_a else (m, k)), device=device).to(dtype)
    b = torch.randn(batch, heads, *((n, k) if trans_b else (k, n)), device=device).to(dtype)

    def sparse(dense):
        return torch.stack([dense[where] for where in blocks_of(layout, block)], dim=1)

    mask = layout.repeat_interleave(block, 1).repeat_interleave(block, 2).to(device)
    left, right = a.double() * (mask if mode == "dsd" else 1), b.double() * (mask if mode == "dds" else 1)
    product = (left.mT if trans_a else left) @ (right.mT if trans_b else right)
    product = product.mT if trans_c else product
    operands = sparse(a) if mode == "dsd" else a, sparse(b) if mode == "dds" else b
    return matmul(layout, block, mode, device, *transposes), *operands, sparse(product) if mode == "sdd" else product


def assert_matches(result, expected):
    torch.testing.assert_close(result.double(), expected, rtol=rounding(result.dtype), atol=2e-4)


@pytest.mark.parametrize("transposes", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_and_transpose(device, mode, transposes):
    op, a, b, expected = make(mode, transposes, device=device)
    assert_matches(poisoned(op, a, b), expected)
    torch.testing.assert_close(BLOCKSPARSE.reference(op._plan, a, b), expected)


@pytest.mark.parametrize(
    ("block", "free", "dtype"),
    [(16, 293, torch.float32), (32, 5, torch.float16), (64, 64, torch.bfloat16), (128, 37, torch.float16)],
)
@pytest.mark.parametrize("mode", MODES)
def test_sampled_configs(device, mode, block, free, dtype):
    op, a, b, expected = make(mode, block=block, free=free, dtype=dtype, device=device, batch=1)
    for config in sample_configs(BLOCKSPARSE, 3, mode=mode, block=block, m=128, n=128, k=128, density=0.5, dtype=dtype):
        assert_matches(poisoned(op, a, b, config=config), expected)


def test_a_last_group_of_column_tiles_may_be_short(device):
    op, a, b, expected = make("dsd", free=64 * 5 + 3, device=device)
    config = {"TILE_N": 64, "TILE_K": 16, "SWAP": False, "GROUP": 4, "num_warps": 4, "num_stages": 2}
    assert_matches(poisoned(op, a, b, config=config), expected)


@pytest.mark.parametrize("mode", MODES)
def test_strided_operands_and_out(device, mode):
    op, a, b, expected = make(mode, device=device)
    a, b = (torch.stack([each, each * torch.nan], dim=-1)[..., 0] for each in (a, b))
    padded = torch.full((*expected.shape, 2), 7.0, device=device)
    out = padded[..., 1]
    assert op(a, b, out=out) is out
    assert_matches(out, expected)
    assert (padded[..., 0] == 7).all()


def test_an_excluded_nan_never_reaches_the_result(device):
    op, a, b, expected = make("dsd", device=device)
    b[:, 0, 16:32] = torch.nan
    assert_matches(op(a, b), expected)


def test_empty_layouts_and_sizes(device):
    nothing, dense = torch.zeros(1, 2, 2), torch.randn(1, 1, 32, 32, device=device)
    sparse = matmul(nothing, 16, "sdd", device)(dense, dense)
    assert sparse.shape == (1, 0, 16, 16)
    assert poisoned(matmul(nothing, 16, "dsd", device), sparse, dense).eq(0).all()
    no_terms = poisoned(matmul(nothing + 1, 16, "sdd", device), dense[..., :0], dense[:, :, :0])
    assert no_terms.shape == (1, 4, 16, 16)
    assert no_terms.eq(0).all()


def test_bad_arguments_are_named(device):
    op, a, b, expected = make("dsd", free=48, device=device)
    with pytest.raises(NotImplementedError, match="'ddd'"):
        matmul(LAYOUT, 16, "ddd", device)
    for arguments, message in [((LAYOUT, 24), "block"), ((LAYOUT[0], 16), "layout"), ((LAYOUT * 2, 16), "0 and 1")]:
        with pytest.raises(ValueError, match=message):
            matmul(*arguments, "dsd", device)
    for arguments, message in [
        ((a, b[:, :, :32]), "K = 48"),
        ((a, b[:, :1]), "H = 2"),
        ((a[:, :3], b), "nnz = 6"),
        ((b, b), "a is sparse"),
        ((a, b[:1]), "batch size"),
        ((a, b.half()), "dtype"),
        ((a, b, expected[:1].float()), "out must have shape"),
        ((a, b, b[:, :, :32]), "share memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*arguments)
    with pytest.raises(ValueError, match="layout covers"):
        matmul(LAYOUT, 16, "sdd", device)(b, b)
