import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.common import FP8
from tiletune.compat.direct_launch import launcher_for
from tiletune.kernels.shared.floats import narrow, widen_pairs
from tiletune.kernels.swiglu.precision import FORMAT_NAMES

pytestmark = [pytest.mark.oldest_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@triton.jit
def widening(pairs_ptr, out_ptr, FORMAT: tl.constexpr, ARCH: tl.constexpr):
    places = tl.arange(0, 256)
    low, high = widen_pairs(tl.load(pairs_ptr + places), FORMAT, ARCH)
    tl.store(out_ptr + 2 * places, low)
    tl.store(out_ptr + 2 * places + 1, high)


@triton.jit
def narrowing(values_ptr, out_ptr, FORMAT: tl.constexpr, ARCH: tl.constexpr):
    places = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(out_ptr + places, narrow(tl.load(values_ptr + places), FORMAT, ARCH))


def both_ways(device):
    """With integers, and with the GPU's own instructions if it has them."""
    return {0, launcher_for(device).arch}


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() | found.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_value_widens_as_in_torch(device, dtype):
    values = torch.arange(256, device=device).byte()
    pairs = torch.stack([values, values.flip(0)], dim=1).flatten()
    for arch in both_ways(device):
        widening[(1,)](pairs.view(torch.int16), out := torch.empty(512, device=device), FORMAT_NAMES[dtype], arch)
        assert_identical(out, pairs.view(dtype).float())


@pytest.mark.parametrize("dtype", [*FP8, torch.bfloat16])
def test_ties_and_their_neighbours_narrow_as_in_torch(device, dtype):
    tops = torch.arange(-(2**15), 2**15, device=device).int() << 16
    values = torch.cat([tops, tops - 1, tops + 1, tops + 0x8000]).view(torch.float32)
    largest = torch.finfo(dtype).max if dtype in FP8 else torch.inf
    for arch in both_ways(device):
        out = torch.empty(len(values), dtype=torch.uint8 if dtype in FP8 else torch.uint16, device=device)
        narrowing[(len(values) // 4096,)](values, out, FORMAT_NAMES[dtype], arch)
        assert_identical(out.view(dtype).float(), values.clamp(-largest, largest).to(dtype).float())
