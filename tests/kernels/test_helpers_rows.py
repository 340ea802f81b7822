"""Reductions, statistics, search and sort."""

import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from numpy.testing import assert_allclose, assert_array_equal

from tests.kernels.helper_launches import INF, NAN, as_numpy, bits, corners, launch, outputs_like, pick, tile
from tiletune.kernels import helpers

pytestmark = [pytest.mark.oldest_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def width(device):
    """On a GPU, a row spans several warps."""
    return 8 if device.type == "cpu" else 256


def rows_of_corners(dtype, width):
    """One row is constant, one holds zeros of both signs if they exist, and only the last has NaN: two of them."""
    places = torch.stack([torch.randint(low, high, (width,)) for low, high in [(1, 2), (3, 5), (1, 8), (1, 8)]])
    places[3, [2, -2]] = 0
    return pick(corners(dtype), places)


@triton.jit
def reduce_along(x, index, out_ptr, indices_ptr, DIM: tl.constexpr, LEFT: tl.constexpr):
    places = 4 * tl.arange(0, LEFT) if LEFT > 1 else 0
    least, least_index = helpers.min_with_index(x, index, DIM)
    most, most_index = helpers.max_with_index(x, index, DIM)
    tl.static_assert(helpers.max2(x, DIM).dtype == x.dtype)
    tl.store(out_ptr + places, helpers.min2(x, DIM))
    tl.store(out_ptr + places + 1, helpers.max2(x, DIM))
    tl.store(out_ptr + places + 2, least)
    tl.store(out_ptr + places + 3, most)
    tl.store(indices_ptr + places, least_index)
    tl.store(indices_ptr + places + 1, most_index)


@triton.jit
def reducing(inputs, outputs, indices, WIDTH: tl.constexpr):
    # Indices that fall, so that the lowest is not the first.
    falling = WIDTH - 1 - tl.arange(0, WIDTH)
    reduce_along(tl.load(inputs[0] + tl.arange(0, WIDTH)), falling, outputs[0], indices[0], 0, 1)
    reduce_along(tl.load(inputs[1] + tile(WIDTH, 4)), falling[:, None], outputs[1], indices[1], 0, 4)
    for i in tl.static_range(2, len(inputs)):
        reduce_along(tl.load(inputs[i] + tile(4, WIDTH)), falling[None, :], outputs[i], indices[i], -1, 4)


def test_nan_wins_a_row_and_a_tie_goes_to_the_lowest_index(device, width):
    dtypes = [torch.float64, torch.float16, torch.float32, torch.bfloat16, torch.int64, torch.uint32]
    rows = [rows_of_corners(dtype, width) for dtype in dtypes]
    rows[0] = rows[0][3:]
    indices = [torch.zeros(4, 4).int() for _ in rows]
    inputs = [rows[0], rows[1].T.contiguous(), *rows[2:]]
    launch(reducing, device, inputs, outputs := outputs_like(rows, 4, 4), indices, width)
    for x, found, found_indices in zip(rows, outputs, indices, strict=True):
        by_index = as_numpy(x)[:, ::-1]
        assert_array_equal(as_numpy(found)[: len(x)].T, [by_index.min(1), by_index.max(1)] * 2)
        assert_array_equal(found_indices[: len(x), :2].T, [by_index.argmin(1), by_index.argmax(1)])


@triton.jit
def multiplying(inputs, outputs, WIDTH: tl.constexpr):
    rows = tl.arange(0, 4)
    for i in tl.static_range(len(inputs)):
        x = tl.load(inputs[i] + tile(4, WIDTH))
        tl.store(outputs[i] + rows, helpers.prod(x, -1))
        tl.store(outputs[i] + rows + 4, helpers.any(x, 1))
        tl.store(outputs[i] + rows + 8, helpers.any(x < 0, 1))
        tl.store(outputs[i] + 12, helpers.prod(tl.load(inputs[i] + tl.arange(0, WIDTH)), 0))


def test_prod_and_any(device, width):
    floats, integers = torch.ones(4, width), torch.ones(4, width).long()
    floats[0, -3:], floats[1], floats[2], floats[3, :2] = torch.tensor([-0.5, 3, 7]), -0.0, 0, torch.tensor([INF, 0])
    integers[0, -3:], integers[1], integers[2] = torch.tensor([-(2**40), 3, 7]), 0, 0
    floats[2, 5], integers[2, 5] = NAN, -(2**40)
    launch(multiplying, device, inputs := [floats, integers], outputs := outputs_like(inputs, 13), width)
    for x, found in zip(inputs, outputs, strict=True):
        assert_array_equal(found, torch.cat([x.prod(1), x.any(1), (x < 0).any(1), x[:1].prod(1)]))


@triton.jit
def selecting(inputs, outputs):
    places = tl.arange(0, 8)
    diagonal = places[:, None] == places[None, :]
    for i in tl.static_range(len(inputs)):
        x = tl.load(inputs[i] + tile(8, 8))
        tl.store(outputs[i] + places, helpers.select_one(x, diagonal, 0))
        tl.store(outputs[i] + places[:, None] + 8, helpers.select_one(x, places == 5, dim=-1, keep_dims=True))
        tl.store(outputs[i] + 16, helpers.select_one(tl.load(inputs[i] + places), places == 3, 0))


def test_a_selected_element_keeps_its_bits(device):
    places = torch.arange(8)[:, None].neg() % 8 * 2 + torch.arange(8)
    inputs = [corners(dtype)[places % 8] for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int8)]
    bits(inputs[0])[0, 0] = -12345  # a NaN with a payload
    inputs.append(places % 3 == 0)
    launch(selecting, device, inputs, outputs := outputs_like(inputs, 17))
    for x, found in zip(map(bits, inputs), outputs, strict=True):
        assert torch.equal(bits(found), torch.cat([x.diagonal(), x[:, 5], x[0, 3:4]]))


@triton.jit
def summing_exponentials(x_ptr, out_ptr, WIDTH: tl.constexpr):
    for FAST in tl.static_range(2):
        most, total = tl.full((8, WIDTH), float("-inf"), tl.float32), tl.zeros((8, WIDTH), tl.float32)
        for step in range(3):
            x = tl.load(x_ptr + 8 * WIDTH * step + tile(8, WIDTH))
            most, total = helpers.online_softmax_combine(most, total, x, FAST)
        if FAST:
            row_most, row_total = helpers.online_softmax_reduce(tl.trans(most), tl.trans(total), 0, FAST)
        else:
            row_most, row_total = helpers.online_softmax_reduce(most, total, 1, FAST)
        tl.store(out_ptr + 16 * FAST + tl.arange(0, 8), row_most)
        tl.store(out_ptr + 16 * FAST + tl.arange(8, 16), row_total)


def test_online_softmax_gives_each_rows_maximum_and_sum(device, width):
    x = torch.randn(3, 8, width) * 3
    x[:, 0], x[:2, 1], x[:, 2, 1:], x[1, 3, 2], x[1, 4, 2] = -INF, -INF, -INF, NAN, INF
    x[:, 5] += 1e4
    x[:, 6] -= 1e4
    launch(summing_exponentials, device, x, out := torch.zeros(2, 2, 8), width)
    most = x.amax((0, 2))
    total = (x.double() - most[:, None]).exp().sum((0, 2))
    total[0] = 3 * width
    for found_most, found_total in out:
        assert_array_equal(found_most, most)
        assert_allclose(found_total, total, rtol=1e-5)


@triton.jit
def averaging(x_ptr, counts_ptr, out_ptr, WIDTH: tl.constexpr):
    counts = tl.load(counts_ptr + tile(8, WIDTH))
    # Rubbish, which the first iteration must replace.
    mean = tl.full((8, WIDTH), 5.0, tl.float32)
    m2, weight = mean, mean
    for step in range(3):
        x = tl.load(x_ptr + 8 * WIDTH * step + tile(8, WIDTH))
        new_mean, new_m2, new_weight = helpers.welford_reduce(x, mean, m2, weight, step == 0)
        counted = step < counts
        mean, m2 = tl.where(counted, new_mean, mean), tl.where(counted, new_m2, m2)
        weight = tl.where(counted, new_weight, weight)
    mean, m2, weight = tl.where(counts > 0, mean, 1e30), tl.where(counts > 0, m2, 0), tl.where(counts > 0, weight, 0)
    row_mean, row_m2, row_weight = helpers.welford(mean, m2, weight, -1)
    merged = helpers.welford_combine(float("nan"), 0.0, 0.0, row_mean, row_m2, row_weight)
    for i in tl.static_range(3):
        tl.store(out_ptr + 8 * i + tl.arange(0, 8), merged[i])


@triton.jit
def computing(x_ptr, out_ptr, CASE: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, 4))
    wide = x.to(tl.float32)
    if CASE == "prod":
        result = helpers.prod(x, 0)
    elif CASE == "means":
        result = helpers.welford_reduce(x, x, wide, wide, False)[1]
    elif CASE == "counts":
        result = helpers.welford_reduce(wide, wide, wide, x, False)[2]
    elif CASE == "pair":
        result = helpers.welford_combine(wide, x, wide, wide, x, wide)[1]
    elif CASE == "axis":
        result = helpers.welford(x, x, x, 0)[1]
    else:
        result = helpers.welford_reduce(x, 3 * wide, wide, tl.full((4,), 1, tl.float32), False)[0]
    tl.store(out_ptr + tl.arange(0, 4), result)


def test_the_interpreter_refuses_bf16_arithmetic_but_takes_bf16_samples(device):
    x, out = torch.tensor([1, 2, 3, 4], dtype=torch.bfloat16), torch.zeros(4)
    launch(computing, device, x, out, "samples")
    assert out.tolist() == [2, 4, 6, 8]
    for case in ("prod", "means", "counts", "pair", "axis") if device.type == "cpu" else ():
        with pytest.raises(triton.TritonError, match="has no bf16 arithmetic"):
            launch(computing, device, x, out, case)


def test_welford_ignores_lanes_without_samples(device, width):
    x, counts = torch.randn(3, 8, width), torch.randint(4, (8, width))
    counts[0], counts[1, :-1], counts[1, -1], counts[2], counts[3, 0], counts[4, :2] = 0, 0, 1, 1, 3, 0
    x[:, 2], x[1, 3, 0] = INF, NAN
    x[:, 4] += 1000
    launch(averaging, device, x, counts, out := torch.zeros(3, 8), width)
    assert_array_equal(out[2], counts.sum(1))
    assert out[1, 0] == 0
    for row in range(1, 8):
        samples = x[:, row][torch.arange(3)[:, None] < counts[row]].double().numpy()
        assert_allclose(out[0, row], samples.mean(), rtol=1e-6, atol=1e-6)
        assert_allclose(out[1, row], samples.var() * len(samples), rtol=1e-3 if row == 4 else 1e-5)


@triton.jit(do_not_specialize=["size"])
def searching(values_ptr, boundaries_ptr, shuffled_ptr, sorter_ptr, out_ptr, size):
    """Three rows of up to 9 boundaries, stored as columns. A fourth row of values has none."""
    rows, places = tl.arange(0, 4)[:, None], tile(4, 16)
    starts = tl.where(rows < 3, rows.to(tl.int64), 2**40)
    values = tl.load(values_ptr + places)
    for RIGHT in tl.static_range(2):
        plain = helpers.bucketize_binary_search(
            values, boundaries_ptr, size, 27, 3, starts, tl.int32, RIGHT, None, None, None
        )
        indirect = helpers.bucketize_binary_search(
            values, shuffled_ptr, size, 27, 3, starts, tl.int64, RIGHT, sorter_ptr, 2, starts * 18
        )
        tl.static_assert(plain.dtype == tl.int32 and indirect.dtype == tl.int64)
        tl.store(out_ptr + 128 * RIGHT + places, plain)
        tl.store(out_ptr + 128 * RIGHT + places + 64, indirect)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_search_in_strided_rows_with_and_without_a_sorter(device, dtype):
    values = corners(dtype).repeat(4, 2) + torch.arange(16) // 8
    for size in (0, 1, 2, 7, 8, 9):
        shuffled = corners(dtype)[torch.randint(1, 8, (3, size))]
        boundaries, sorter = shuffled.sort()
        stored, spread = torch.zeros(2, 9, 3, dtype=dtype), torch.zeros(3, 9, 2).long()
        stored[0, :size], stored[1, :size], spread[:, :size, 0] = boundaries.T, shuffled.T, sorter
        out = torch.zeros(2, 2, 4, 16).long()
        launch(searching, device, values, stored[0].clone(), stored[1].clone(), spread, out, size)
        for right, indirect in itertools.product(range(2), repeat=2):
            assert torch.equal(out[right, indirect, :3], torch.searchsorted(boundaries, values[:3], right=bool(right)))


@triton.jit
def searching_scalars(boundaries_ptr, out_ptr):
    value = tl.program_id(0)
    one = helpers.bucketize_binary_search(value, boundaries_ptr, 5, 10, 1, 0, tl.int32, True, None, None, None)
    none = helpers.bucketize_binary_search(value, boundaries_ptr, 0, 0, 1, 0, tl.int32, True, None, None, None)
    rows = tl.arange(0, 2)
    both = helpers.bucketize_binary_search(value, boundaries_ptr, 5, 10, 1, 5 * rows, tl.int32, False, None, None, None)
    tl.store(out_ptr + 4 * value, one)
    tl.store(out_ptr + 4 * value + 1, none)
    tl.store(out_ptr + 4 * value + 2 + rows, both)


def test_search_for_a_scalar_in_a_constant_size(device):
    boundaries = torch.tensor([[0, 2, 2, 3, 5], [-INF, 1, 4, NAN, NAN]])
    first, second = boundaries.numpy()
    launch(searching_scalars, device, boundaries, out := torch.ones(6, 4).int(), programs=6)
    values = np.arange(6)
    expected = [
        np.searchsorted(first, values, "right"),
        0 * values,
        *(np.searchsorted(row, values) for row in (first, second)),
    ]
    assert_array_equal(out.T, expected)


@triton.jit
def sort_rows(x_ptr, out_ptr, order_ptr, length, WIDTH: tl.constexpr, STABLE: tl.constexpr, DESCENDING: tl.constexpr):
    places, columns = tile(4, WIDTH), tl.arange(0, WIDTH)[None, :].to(tl.int16)
    x, order = helpers.sort_with_index(tl.load(x_ptr + places), columns, length, 1, STABLE, DESCENDING)
    tl.store(out_ptr + places, x)
    tl.store(order_ptr + places, order)


@triton.jit(do_not_specialize=["length"])
def sorting_stably(inputs, outputs, orders, length, WIDTH: tl.constexpr):
    for i in tl.static_range(len(inputs)):
        sort_rows(inputs[i], outputs[i], orders[i], length, WIDTH, True, i % 2)


def test_a_stable_sort_of_a_valid_length_is_torchs(device):
    width = 8 if device.type == "cpu" else 64
    inputs = [rows_of_corners(dtype, width) for dtype in (torch.float32, torch.bfloat16)]
    for length in (0, width - 3, width):
        orders = [torch.zeros(4, width).long() for _ in inputs]
        outputs = outputs_like(inputs, 4, width)
        launch(sorting_stably, device, inputs, outputs, orders, length, width, num_warps=8)
        for descending, (x, found, order) in enumerate(zip(inputs, outputs, orders, strict=True)):
            assert torch.equal(order[:, :length], x[:, :length].sort(stable=True, descending=bool(descending)).indices)
            assert torch.equal(order.sort().values, torch.arange(width).expand(4, width))
            assert torch.equal(bits(found), bits(x).gather(1, order))


@triton.jit
def sorting(inputs, outputs, orders):
    sort_rows(inputs[0], outputs[0], orders[0], None, 8, False, False)
    sort_rows(inputs[1], outputs[1], orders[1], None, 4, False, True)
    sort_rows(inputs[2], outputs[2], orders[2], None, 1, False, False)
    places = tl.arange(0, 16)
    x, order = helpers.sort_with_index(tl.load(inputs[3] + places), places, None)
    tl.store(outputs[3] + places, x)
    tl.store(orders[3] + places, order)


def test_an_unstable_sort_loses_no_tied_element(device):
    inputs = [
        rows_of_corners(torch.float64, 8),
        rows_of_corners(torch.int64, 4),
        torch.randn(4, 1),
        pick(corners(torch.uint32), torch.randperm(16)[None] % 8),
    ]
    outputs, orders = [torch.empty_like(x) for x in inputs], [torch.full(x.shape, -1) for x in inputs]
    launch(sorting, device, inputs, outputs, orders)
    for x, found, order, step in zip(inputs, outputs, orders, (1, -1, 1, 1), strict=True):
        assert_array_equal(found.numpy(), np.sort(x.numpy())[:, ::step])
        assert torch.equal(order.sort().values, torch.arange(x.shape[1]).expand(x.shape))
        assert torch.equal(bits(found), bits(x).gather(1, order))
