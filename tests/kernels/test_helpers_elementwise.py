import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from numpy.testing import assert_array_equal

from tests.kernels.helper_launches import INF, NAN, as_numpy, bits, corners, launch, outputs_like, pick, tile
from tiletune.kernels import helpers

pytestmark = [pytest.mark.oldest_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@triton.jit
def dividing(inputs, outputs, small_ptr):
    for i in tl.static_range(len(inputs)):
        x = tl.load(inputs[i] + tl.arange(0, 8))
        tl.store(outputs[i] + tile(8, 8), helpers.div_floor_integer(x[:, None], x[None, :]))
        tl.store(outputs[i] + tile(8, 8) + 64, helpers.remainder_integer(x[:, None], x[None, :]))
    places = tl.arange(0, 1024)
    tl.store(small_ptr + places, helpers.div_floor_integer(places - 512, 4))
    tl.store(small_ptr + 1024, helpers.div_floor_integer(-7, 2))
    tl.store(small_ptr + 1025, helpers.remainder_integer(7, -2))


def test_integers_divide_as_in_python(device):
    inputs = [corners(dtype) for dtype in (torch.int8, torch.int32, torch.int64, torch.uint32, torch.uint64)]
    launch(dividing, device, inputs, outputs := outputs_like(inputs, 2, 8, 8), small := torch.zeros(1026).int())
    for x, found in zip(inputs, outputs, strict=True):
        assert_array_equal(found.numpy(), np.stack(np.divmod(x.numpy()[:, None], x.numpy())), strict=True)
    assert small.tolist() == [*(value // 4 for value in range(-512, 512)), -4, -1]


@triton.jit
def comparing(inputs, outputs, indices_ptr):
    places = tile(16, 16)
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    for i in tl.static_range(len(inputs)):
        a, b = tl.load(inputs[i] + rows), tl.load(inputs[i] + columns)
        tl.static_assert(helpers.minimum(a, b).dtype == a.dtype)
        if a.dtype.is_fp16():
            tl.static_assert(helpers.minimum(a, 1.0).dtype == a.dtype)
            tl.static_assert(helpers.maximum(1.0, a).dtype == a.dtype)
        least, least_index = helpers.minimum_with_index(a, rows, b, columns)
        most, most_index = helpers.maximum_with_index(a, rows, b, columns)
        tl.store(outputs[i] + places, helpers.minimum(a, b))
        tl.store(outputs[i] + places + 256, helpers.maximum(a, b))
        tl.store(outputs[i] + places + 512, least)
        tl.store(outputs[i] + places + 768, most)
        tl.store(indices_ptr + 512 * i + places, least_index)
        tl.store(indices_ptr + 512 * i + places + 256, most_index)


def test_nan_wins_a_pair_and_a_tie_goes_to_the_lower_index(device):
    dtypes = [torch.float32, torch.float16, torch.float64, torch.bfloat16, torch.int64, torch.uint32]
    inputs = [pick(corners(dtype), torch.arange(16) % 8) for dtype in dtypes]
    indices = torch.zeros(len(inputs), 2, 16, 16).int()
    launch(comparing, device, inputs, outputs := outputs_like(inputs, 4, 16, 16), indices)
    pairs = np.sort(np.indices((16, 16)), axis=0)
    for x, found, found_indices in zip(inputs, outputs, indices, strict=True):
        values = as_numpy(x)[pairs]
        assert_array_equal(as_numpy(found)[:2], [values.min(0), values.max(0)])
        winners = np.where([values.argmin(0), values.argmax(0)], pairs[1], pairs[0])
        assert_array_equal(found_indices, winners)
        assert torch.equal(bits(found[2:]), bits(x)[torch.from_numpy(winners)])


@triton.jit
def exponentiating(inputs, outputs):
    places = tl.arange(0, 64)
    for i in tl.static_range(len(inputs)):
        tl.store(outputs[i] + places, helpers.exp(tl.load(inputs[i] + places), False))
        tl.store(outputs[i] + places + 64, helpers.exp(tl.load(inputs[i] + places), True))


def test_exp_in_both_modes(device):
    x = torch.cat([torch.tensor([NAN, -INF, INF, -0.0, 1e4, -1e4]), torch.linspace(-80, 80, 58)])
    launch(exponentiating, device, inputs := [x, x.double()], outputs := outputs_like(inputs, 2, 64))
    for found, tolerances in zip(outputs, [(5e-7, 2e-5), (1e-14, 1e-13)], strict=True):
        for powers, rtol in zip(found, tolerances, strict=True):
            torch.testing.assert_close(powers.double(), x.double().exp(), rtol=rtol, atol=0, equal_nan=True)


@triton.jit
def splitting(inputs, mantissas, exponents_ptr):
    places = tl.arange(0, 256)
    for i in tl.static_range(len(inputs)):
        mantissa, exponent = helpers.frexp(tl.load(inputs[i] + places))
        tl.static_assert(exponent.dtype == tl.int32)
        tl.store(mantissas[i] + places, mantissa)
        tl.store(exponents_ptr + 256 * i + places, exponent)


def test_frexp_is_exact_for_subnormals_too(device):
    inputs = []
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        width = torch.finfo(dtype).bits
        edges = [(1 << place) - less for place in range(width - 1) for less in (0, 1)]
        edges = torch.tensor(edges).to(bits(corners(dtype)).dtype).view(dtype)
        inputs.append(torch.cat([corners(dtype), edges, -edges, torch.randn(256).to(dtype)])[:256])
    launch(splitting, device, inputs, mantissas := outputs_like(inputs, 256), exponents := torch.zeros(4, 256).int())
    for x, found, found_exponents in zip(inputs, mantissas, exponents, strict=True):
        expected, expected_exponents = zip(*map(math.frexp, x.tolist()), strict=True)
        assert_array_equal(found.double(), expected)
        assert torch.equal(bits(found) < 0, bits(x) < 0)
        assert found_exponents.tolist() == list(expected_exponents)


@triton.jit
def pack_and_unpack(x_ptr, back_ptr, words_ptr, UNSIGNED: tl.constexpr, PACK: tl.constexpr):
    places = tl.arange(0, 8)
    x = tl.load(x_ptr + places)
    pack = helpers.pack_value_flag(x, places - 1, UNSIGNED, PACK)
    tl.store(words_ptr + places, pack)
    tl.store(words_ptr + places + 8, helpers.unpack_flag(pack, PACK))
    tl.store(back_ptr + places, helpers.unpack_value(pack, x.dtype, UNSIGNED))


@triton.jit
def packing(inputs, outputs, words_ptr):
    pack_and_unpack(inputs[0], outputs[0], words_ptr, tl.uint32, tl.uint64)
    pack_and_unpack(inputs[1], outputs[1], words_ptr + 16, tl.uint16, tl.uint32)
    pack_and_unpack(inputs[2], outputs[2], words_ptr + 32, tl.uint8, tl.uint32)


def test_a_value_and_a_flag_keep_to_their_halves(device):
    inputs = [corners(dtype) for dtype in (torch.float32, torch.bfloat16, torch.int8)]
    launch(packing, device, inputs, outputs := outputs_like(inputs, 8), words := torch.zeros(3, 2, 8).to(torch.uint64))
    for x, back, (packs, flags), half in zip(inputs, outputs, words.tolist(), (32, 16, 16), strict=True):
        assert torch.equal(bits(back), bits(x))
        assert flags == [flag % 2**half for flag in range(-1, 7)]
        unsigned = [value % 256 ** x.element_size() for value in bits(x).tolist()]
        assert packs == [value << half | flag for value, flag in zip(unsigned, flags, strict=True)]


@triton.jit
def drawing(ranges_ptr, out_ptr, seed):
    places, row = tl.arange(0, 1024), tl.program_id(0)
    low, high = tl.load(ranges_ptr + 2 * row), tl.load(ranges_ptr + 2 * row + 1)
    tl.store(out_ptr + 2048 * row + places, helpers.randint64(seed, places, low, high))
    tl.store(out_ptr + 2048 * row + places + 1024, helpers.randint64(row, places, -(2**63), 2**63))


def test_random_integers_fill_their_range(device):
    ranges = [(-3, 1000), (-2, 2), (5, 6), (2**62, 2**62 + 2**40), (-(2**63), 2**63 - 1), (-(2**63), 1 - 2**63)]
    launch(drawing, device, torch.tensor(ranges), out := torch.zeros(6, 2, 1024).long(), 5, programs=6)
    assert out[0, 0, :4].tolist() == [250, 648, 656, 163], "what TorchInductor draws"
    assert len(out[:, 1].unique()) == out[:, 1].numel(), "each seed and offset has its own draw"
    for (low, high), draws in [*zip(ranges, out[:, 0], strict=True), ((-(2**63), 2**63), out[0, 1])]:
        assert low <= min(draws.tolist()) <= max(draws.tolist()) < high
        if high - low > 1:
            quarters = np.bincount([4 * (draw - low) // (high - low) for draw in draws.tolist()], minlength=4)
            assert quarters.min() > 200


@helpers.triton_builtin
def plus_digits(x, number, *, _builder=None):
    return _builder.add(x, len(str(tl.constexpr(number).value)), False)


@triton.jit
def load_or_seven(pointers, mask):
    return tl.load(pointers, mask, other=helpers.if_mask(mask, 7))


@triton.jit
def deciding(x_ptr, out_ptr, SIZE: tl.constexpr):
    PADDED: tl.constexpr = helpers.constexpr_next_power_of_2(SIZE)
    places = tl.arange(0, PADDED)
    x = load_or_seven(x_ptr + places, None)
    tl.static_assert(helpers.constexpr_next_power_of_2(8) == 8)
    tl.static_assert(helpers.is_floating(x))
    tl.static_assert(helpers.is_floating(0.5))
    tl.static_assert(not helpers.is_floating(places))
    tl.static_assert(helpers.promote_to_tensor(x).shape[0] == PADDED)
    tl.static_assert(helpers.promote_to_tensor(True).dtype == tl.int1)
    tl.store(out_ptr + places, load_or_seven(x_ptr + places, places < SIZE))
    tl.store(out_ptr + places + 8, plus_digits(helpers.device_assert_then(x < 8, "too large", x), 1000))
    tl.store(out_ptr + 16, tl.sum(helpers.promote_to_tensor(tl.load(x_ptr + 3)), axis=0))


def test_compile_time_helpers(device):
    launch(deciding, device, torch.arange(8.0), out := torch.zeros(17), 5)
    assert out.tolist() == [0, 1, 2, 3, 4, 7, 7, 7, *range(4, 12), 3]


def test_a_failed_assertion_raises_in_the_interpreter(device):
    if device.type != "cpu":
        pytest.skip("a failed assertion would end the process's use of the GPU")
    with pytest.raises(triton.InterpreterError, match="too large"):
        launch(deciding, device, torch.arange(8.0) + 1, torch.zeros(17), 5)
