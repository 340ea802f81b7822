import random

import pytest
import torch

from tests.kernels.common import DTYPES, SEEDS, poisoned
from tests.kernels.products import (
    BANDS,
    LAYOUT,
    MODES,
    PERSISTENT,
    ROWS,
    SAMPLED,
    TRANSPOSES,
    WIDE,
    Product,
    assert_matches,
    plainly,
)
from tiletune.kernels.blocksparse import matmul, registered
from tiletune.kernels.blocksparse.layouts import PATTERNS, make_layout
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def restrided(tensor, kind):
    """The same values amid NaN, and the whole of that memory."""
    if kind == "transposed":
        view, memory = restrided(tensor.mT, "aligned")
        return view.mT, memory
    *outer, width = tensor.shape
    start, step = {"aligned": (8, 1), "unaligned": (1, 1), "every other": (0, 2)}[kind]
    memory = tensor.new_full((*outer, 16 + 2 * width), torch.nan)
    return memory[..., start::step][..., :width].copy_(tensor), memory


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_and_transpose_forward_and_backward(device, mode, transposes):
    product = Product(mode, transposes, device=device)
    operands = [each.requires_grad_() for each in product.operands(batch=1)]
    found, expected = poisoned(product.op, *operands), product.dense(*operands)
    assert_matches(found, expected)
    torch.testing.assert_close(BLOCKSPARSE.reference(product.op._plan, *operands), expected)
    out_grad = torch.randn_like(found)
    gradients = (poisoned(torch.autograd.grad, each, operands, out_grad.to(each)) for each in (found, expected))
    for pair in zip(*gradients, strict=True):
        assert_matches(*pair)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layouts_sizes_strides_and_configs(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    block = (16, 32, 64, 128)[seed % 4]
    rows, columns = (draw.randint(1, 2 + 128 // block) for _ in range(2))
    heads = [make_layout(draw.choice(PATTERNS), rows, columns, draw.random()) for _ in range(draw.randint(1, 2))]
    product = Product(MODES[seed % 3], draw.choice(TRANSPOSES), torch.cat(heads), block, device=device)
    operands = product.operands(draw.choice([1, 5, 37, 64, 72, 136]), draw.choice(DTYPES), draw.randint(1, 2))
    expected = product.dense(*operands)
    kinds = draw.choices(["aligned", "transposed", "unaligned", "every other"], [3, 3, 1, 1], k=3)
    (a, _), (b, _), (out, memory) = map(restrided, [*operands, torch.full_like(expected, 7).to(operands[0])], kinds)
    config = draw.choice(BLOCKSPARSE.configs(registered.shape_of(product.op._plan, a, b)))
    assert product.op(a, b, out, config=config) is out
    assert_matches(out, expected, config)
    assert (~memory.isnan()).sum() == out.numel()


@pytest.mark.parametrize(
    ("mode", "block", "config"),
    [
        ("dsd", 64, ROWS),
        ("dds", 64, PERSISTENT),
        ("dsd", 128, PERSISTENT | WIDE | {"SWAP": True}),
        ("dsd", 64, plainly(ROWS, "persistent")),
        ("dds", 32, plainly(BANDS, "single")),
        ("sdd", 64, SAMPLED | WIDE | {"schedule": "persistent"}),
        ("dds", 16, BANDS),
        ("dsd", 64, BANDS),
        ("sdd", 32, SAMPLED),
        ("sdd", 16, SAMPLED | {"TILE_M": 64, "BY_COLUMNS": True}),
        ("sdd", 128, SAMPLED),
        ("sdd", 64, SAMPLED | WIDE | {"HALVE": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("free", [128 * 4 + 8, 1])
def test_each_algorithm_with_and_without_tma(device, mode, block, config, free):
    """The wider size leaves a last group of column tiles short; Triton makes the other a constant."""
    product = Product(mode, block=block, device=device)
    a, b = product.operands(free, torch.float16, batch=1)
    assert_matches(poisoned(product.op, a, b, config=config), product.dense(a, b))


@pytest.mark.parametrize(("mode", "block"), [("dsd", 16), ("dds", 32), ("sdd", 16), ("sdd", 32), ("sdd", 64)])
def test_long_steps_end_with_a_short_one_and_leak_nothing(device, mode, block):
    torch.manual_seed(block)
    layout = torch.rand(2, 2, (128 if mode == "sdd" else 640) // block) < 0.6
    layout[0, 0], layout[0, 1, -1] = torch.arange(layout.shape[2]) > 0, True
    product = Product(mode, (False, mode == "dds", False), layout, block, device=device)
    a, b = product.operands(296 if mode == "sdd" else 24, torch.float16, batch=1)
    expected = product.dense(a, b)
    if mode == "dsd":
        b[0, 0, :block] = torch.nan
        expected[0, 0, block:] += torch.nan if layout[0, 1, 0] else 0
    shape = registered.shape_of(product.op._plan, a, b)
    configs = [config for config in BLOCKSPARSE.configs(shape) if config["TILE_K"] > 64]
    assert configs
    for config in configs:
        found = poisoned(product.op, a, b, config=config)
        assert torch.equal(found.isnan(), expected.isnan())
        assert_matches(found.nan_to_num(), expected.nan_to_num(), config)


@pytest.mark.parametrize("excluded", [torch.nan, torch.inf])
@pytest.mark.parametrize(("block", "config"), [(16, None), (16, BANDS), (64, BANDS), (64, PERSISTENT)], ids=str)
def test_a_value_reaches_only_the_rows_whose_layout_includes_it(device, block, config, excluded):
    product = Product("dsd", block=block, device=device)
    a, b = product.operands(24, torch.float16, batch=1)
    expected = product.dense(a, b)
    b[:, :, 0, 3] = b[:, 0, block : 2 * block] = excluded
    found = product.op(a, b, config=config)
    assert not found[:, :, :block, 3].isfinite().any()
    found[:, :, :block, 3] = expected[:, :, :block, 3] = 0
    assert_matches(found, expected)


def test_a_sampled_block_ignores_the_other_rows_and_columns_of_its_tile(device):
    product = Product("sdd", device=device)
    a, b = product.operands(24, torch.float16)
    expected = product.dense(a, b)
    a[:, 0, 16:] = b[:, 0, :, 16:32] = torch.nan
    assert_matches(product.op(a, b, config=SAMPLED), expected)


def test_broadcast_operands_and_gradients(device):
    product = Product("dds", block=64, device=device)
    a, b = product.operands(8, torch.float16)
    shared = b[:1].requires_grad_()
    found, expected = product.op(a, shared.expand_as(b), config=ROWS), product.dense(a, shared.expand_as(b))
    assert_matches(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), shared) for each in (found, expected)), atol=0.02, rtol=0
    )


def test_only_the_wanted_gradients_are_computed_and_each_is_looked_up(device, monkeypatch):
    looked_up, launch = [], registered.launch
    monkeypatch.setattr(registered, "launch", lambda *arguments: (looked_up.append(arguments), launch(*arguments)))
    product = Product("dsd", layout=torch.ones(1, 4, 4).tril(), device=device)
    a, b = product.operands(batch=1)
    forward = BLOCKSPARSE.default(registered.shape_of(product.op._plan, a, b))
    product.op(a.requires_grad_(), b, config=forward).sum().backward()
    shape = {"block": 16, "m": 64, "density": 10 / 16, "dtype": "float32", "pattern": "causal"}
    assert [(each[1], each[3]) for each in looked_up] == [
        (BLOCKSPARSE.spec.shape({**shape, "mode": "dsd", "n": 20, "k": 64}), forward),
        (BLOCKSPARSE.spec.shape({**shape, "mode": "sdd", "n": 64, "k": 20, "trans_b": True}), None),
    ]


def test_second_order_gradients(device):
    def second(function):
        (first,) = torch.autograd.grad(function(a, b).sin().sum(), a, create_graph=True)
        return torch.autograd.grad(first.sum(), b)

    with torch.inference_mode():
        product = Product("sdd", device=device)
    a, b = (each.requires_grad_() for each in product.operands(5, batch=1))
    torch.testing.assert_close(second(product.op), second(product.dense), rtol=1e-3, atol=1e-3)


def test_autograd_follows_out(device):
    product = Product("dsd", device=device)
    a, b = product.operands(batch=1)
    out = torch.ones_like(product.op(a, b))
    saved_it = (torch.ones_like(out).requires_grad_() * out).sum()
    product.op(a, b, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_it.backward()
    assert product.op(a.requires_grad_(), b, out) is out
    assert_matches(*(torch.autograd.grad(each.sum(), a)[0] for each in (out, product.dense(a, b))))


def test_empty_layouts_and_sizes(device):
    nothing, dense = torch.zeros(1, 2, 2), torch.randn(1, 1, 32, 32, device=device, requires_grad=True)
    sparse = matmul(nothing, 16, "sdd", device)(dense, dense)
    assert sparse.shape == (1, 0, 16, 16)
    zeros = poisoned(matmul(nothing, 16, "dsd", device), sparse, dense)
    assert zeros.eq(0).all()
    assert poisoned(torch.autograd.grad, zeros.sum(), dense)[0].eq(0).all()
    no_terms = poisoned(matmul(nothing + 1, 16, "sdd", device), dense[..., :0], dense[:, :, :0])
    assert no_terms.shape == (1, 4, 16, 16)
    assert no_terms.eq(0).all()
    for sizes in [(0, 2, 2), (1, 0, 2), (1, 2, 0)]:
        product = Product("dsd", layout=torch.zeros(sizes), device=device)
        operands = product.operands()
        assert_matches(poisoned(product.op, *operands), product.dense(*operands))


def test_bad_arguments_are_named(device):
    product = Product("dsd", device=device)
    a, b = product.operands(48)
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
        ((a, b, b.clone()), "out must have shape"),
        ((a, b, b[:, :, :32]), "share memory"),
        ((a, b, b.clone().as_strided((2, 2, 32, 48), (64, 32, 1, 1))), "share memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            product.op(*arguments)
    with pytest.raises(ValueError, match="not a config"):
        product.op(a, b, config=SAMPLED)
    with pytest.raises(TypeError, match="from_bsr"):
        product.op(torch.ones(32, 48).to_sparse_bsr(16), b)
    with pytest.raises(ValueError, match="layout covers"):
        matmul(LAYOUT, 16, "sdd", device)(b, b)
