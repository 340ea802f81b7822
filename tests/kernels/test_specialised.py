"""Hopper's warp-specialised kernels: on such a card, or else in the interpreter with a stand-in for Gluon."""

import random
import sys

import pytest
import torch

from tests.conftest import HAS_GPU
from tests.kernels import emulated_gluon
from tests.kernels.common import poisoned
from tests.kernels.products import TRANSPOSES, Product, assert_matches, in_squares, in_strips
from tests.kernels.sequences import assert_attends, operands, plain_attention
from tiletune import compat
from tiletune.compat import direct_launch
from tiletune.compat.sole_launch import has_warp_groups
from tiletune.core.spaces.attention import SPECIALISED
from tiletune.kernels.attention import attention
from tiletune.kernels.attention import launcher as attention_launcher
from tiletune.kernels.blocksparse import launcher as product_launcher
from tiletune.kernels.blocksparse.layouts import PATTERNS, make_layout

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

IN_GLUON = [
    "shared.warp_groups",
    *(f"attention.specialised{part}" for part in ("", "_launcher")),
    *(f"blocksparse.specialised_{part}" for part in ("dense", "sparse", "launcher")),
]
DTYPES = [torch.float16, torch.bfloat16] if HAS_GPU else [torch.float16]


@pytest.fixture(autouse=True)
def launched(device, monkeypatch):
    """The names of the kernels that were launched."""
    names, launch = [], direct_launch.Launcher.__call__

    def recording(self, kernel, *others):
        names.append(kernel.fn.__name__)
        launch(self, kernel, *others)

    monkeypatch.setattr(direct_launch.Launcher, "__call__", recording)
    if not HAS_GPU:
        monkeypatch.setattr(compat, "gluon", emulated_gluon, raising=False)
        monkeypatch.setitem(sys.modules, "tiletune.compat.gluon", emulated_gluon)
        for module in (attention_launcher, product_launcher):
            monkeypatch.setattr(module, "has_warp_groups", lambda device: True)
        for name in IN_GLUON:
            package, module = f"tiletune.kernels.{name}".rsplit(".", 1)
            # Set first, so that what the test imports is taken away again.
            monkeypatch.setattr(sys.modules[package], module, None, raising=False)
            monkeypatch.setitem(sys.modules, f"{package}.{module}", None)
            del sys.modules[f"{package}.{module}"]
    elif not has_warp_groups(torch.empty(0, device=device).device):
        pytest.skip("they need Hopper")
    return names


@pytest.mark.parametrize("seed", range(64 if HAS_GPU else 8))
def test_products_of_any_layout_size_and_transposes(device, launched, monkeypatch, seed):
    monkeypatch.setattr("tiletune.compat.gluon.overlaps_products_from_registers", lambda: seed % 3 != 1)
    draw, block, most = random.Random(seed), (16, 32, 64, 128)[seed % 4], 1500 if HAS_GPU else 330
    torch.manual_seed(seed)
    rows, columns = (draw.randint(most // block // 2, most // block) for _ in range(2))
    heads = [make_layout(draw.choice(PATTERNS), rows, columns, draw.random() ** 2) for _ in range(1 + seed % 3 // 2)]
    mode, transposes = ("dsd", "dds")[seed // 4 % 2], TRANSPOSES[(seed // 8 + 3 * seed) % 8]
    product = Product(mode, transposes, torch.cat(heads), block, device=device)
    a, b = product.operands(draw.choice([8, 136, 2056 if HAS_GPU else 72]), draw.choice(DTYPES), 1 + (seed % 3 == 1))
    config = in_strips(block, is_wide=seed % 5 < 3)
    assert_matches(poisoned(product.op, a, b, config=config), product.dense(a, b), config)
    assert launched == ["strip_product"]


@pytest.mark.parametrize("block", [16, 64])
def test_a_value_reaches_only_the_rows_whose_layout_includes_it(device, launched, block):
    product = Product("dsd", block=block, device=device)
    a, b = product.operands(24, torch.float16, batch=1)
    expected = product.dense(a, b)
    b[:, :, 0, 3], b[:, 0, block : 2 * block] = torch.inf, torch.nan
    found = product.op(a, b, config=in_strips(block))
    assert not found[:, :, :block, 3].isfinite().any()
    found[:, :, :block, 3] = expected[:, :, :block, 3] = 0
    assert_matches(found, expected)
    assert launched == ["strip_product"]


def test_a_shared_sparse_operand_and_a_result_amid_other_values(device, launched):
    product = Product("dsd", block=32, device=device)
    a, b = product.operands(24, torch.float16)
    a, memory = a[:1].expand_as(a), b.new_full((2, 2, 80, 48), torch.nan)
    out = product.op(a, b, memory[:, :, 8:72, 8:32], config=in_strips(32))
    assert_matches(out, product.dense(a, b))
    assert ((~memory.isnan()).sum(), launched) == (out.numel(), ["strip_product"])


@pytest.mark.parametrize("odd_one", ["blocks apart", "unaligned blocks", "ragged rows"])
def test_operands_that_it_cannot_address_go_to_the_kernel_by_rows(device, launched, odd_one):
    product = Product("dsd", block=32, device=device)
    a, b = product.operands(21 if odd_one == "ragged rows" else 24, torch.float16, batch=1)
    if odd_one == "blocks apart":
        a = a.repeat_interleave(2, 1)[:, ::2]
    elif odd_one == "unaligned blocks":
        a = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    assert_matches(poisoned(product.op, a, b, config=in_strips(32)), product.dense(a, b))
    assert launched == ["row_product"]


@pytest.mark.parametrize("seed", range(32 if HAS_GPU else 8))
def test_sampled_products_of_any_layout_depth_and_transposes(device, launched, seed):
    draw, block, width = random.Random(seed), (64, 128)[seed % 2], (256, 256, 128)[seed % 3]
    torch.manual_seed(seed)
    rows, columns = (draw.randint(1, most // block) for most in ((2000, 2000) if HAS_GPU else (256, 640)))
    layout = torch.rand(1 + seed // 2 % 2, rows, columns) < draw.uniform(0.3, 1)
    layout[0, 0, 0] = True
    product = Product("sdd", TRANSPOSES[(seed + seed // 8) % 8], layout, block, device=device)
    a, b = product.operands(draw.choice([8, 64, 136, 328]), draw.choice(DTYPES), 1 + (seed % 4 == 1))
    assert_matches(poisoned(product.op, a, b, config=in_squares(block, width)), product.dense(a, b))
    assert launched == ["square_product"]


def test_a_value_reaches_only_the_sampled_blocks_of_its_row_or_column(device, launched):
    product = Product("sdd", layout=torch.tensor([[[1, 1, 1, 1, 0], [1, 1, 1, 0, 0]] * 4]), block=64, device=device)
    a, b = product.operands(72, torch.float16, batch=1)
    a[0, 0, 3, 70], b[0, 0, 5, 3 * 64 :] = torch.nan, torch.nan
    found, expected = product.op(a, b, config=in_squares(64, 256)), product.dense(a, b)
    assert torch.equal(found.isnan(), expected.isnan())
    assert_matches(found.nan_to_num(), expected.nan_to_num())
    assert launched == ["square_product"]


def test_ragged_rows_go_to_the_plain_sampled_kernel(device, launched):
    product = Product("sdd", block=64, device=device)
    a, b = product.operands(21, torch.float16, batch=1)
    assert_matches(poisoned(product.op, a, b, config=in_squares(64, 256)), product.dense(a, b))
    assert launched == ["sampled_product"]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("batch", "length", "heads", "group", "depth"),
    [
        (1, 1, 1, 1, 64),
        (2, 128, 1, 1, 128),
        (1, 390, 2, 2, 64),
        *[(3, 2111, 12, 3, 128), (40, 449, 8, 1, 64)] * HAS_GPU,
    ],
)
def test_attention_of_any_length(device, launched, batch, length, heads, group, depth, causal):
    for dtype in DTYPES:
        x = operands(batch, length, heads=heads, group=group, depth=depth, dtype=dtype, device=device)
        assert_attends(poisoned(attention, *x, causal=causal, config=SPECIALISED), plain_attention(*x, causal=causal))
    assert set(launched) == {"attend_in_groups"}


@pytest.mark.parametrize(
    ("batch", "length", "heads"), [(1, 1, 2), (3, 450, 2), *[(7, 1921, 8), (40, 576, 8)] * HAS_GPU]
)
def test_attention_in_three_strips(device, launched, batch, length, heads):
    for dtype in DTYPES:
        x = operands(batch, length, heads=heads, group=2, depth=64, dtype=dtype, device=device)
        assert_attends(poisoned(attention, *x, config=SPECIALISED | {"STRIPS": 3}), plain_attention(*x))
    assert set(launched) == {"attend_in_groups"}


def test_attention_reads_nothing_beyond_a_slice_of_a_cache(device, launched):
    caches = operands(2, 48, heads=1, device=device)
    for cache in caches:
        cache[:, 40:] = torch.nan
    x = [cache[:, :40] for cache in caches]
    assert_attends(attention(*x, config=SPECIALISED), plain_attention(*x))
    assert launched == ["attend_in_groups"]


def test_under_a_causal_mask_a_value_reaches_only_the_rows_from_its_own_on(device, launched):
    length = 330 if HAS_GPU else 12
    q, k, v = operands(2, length, heads=2, group=2, device=device)
    expected = plain_attention(q, k, v, causal=True)
    for key, column, value in [(length - 7, 0, torch.nan), (length - 3, 17, torch.inf)]:
        v[1, key, :, column] = value
        expected[1, key:, :, column] = value
    found, is_finite = poisoned(attention, q, k, v, causal=True, config=SPECIALISED), expected.isfinite()
    torch.testing.assert_close(found[~is_finite].float(), expected[~is_finite], equal_nan=True)
    assert_attends(found[is_finite], expected[is_finite])
    assert launched == ["attend_in_groups"]


@pytest.mark.parametrize(("start", "scale"), [(1, None), (0, -0.1)], ids=["unaligned", "negative scale"])
def test_other_calls_go_to_the_plain_attention_kernel(device, launched, start, scale):
    x = [each[..., start : start + 64] for each in operands(1, 20, heads=1, depth=128, device=device)]
    assert_attends(attention(*x, scale=scale, config=SPECIALISED), plain_attention(*x, scale=scale))
    assert launched == ["attend"]
