"""Elementwise operations."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tiletune.kernels.helpers.compile_time import INTERPRETED

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def promote_to_tensor(x: tl.tensor) -> tl.tensor:
    """A scalar becomes a tile of one element. A tile stays as it is."""
    return tl.where(tl.full((1,), True, tl.int1), x, x)


@triton.jit
def is_floating(x: tl.tensor) -> tl.constexpr:
    return promote_to_tensor(x).dtype.is_floating()


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN if either is."""
    # The selections cost nothing, and give the operands the one type that arithmetic on them would.
    a, b = tl.where(True, a, b), tl.where(False, a, b)
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL).to(a.dtype)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN if either is."""
    a, b = tl.where(True, a, b), tl.where(False, a, b)
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL).to(a.dtype)


@triton.jit
def exp(x: tl.tensor, use_fast_math: tl.constexpr) -> tl.tensor:
    """Of fp32 or fp64. The fast form is 2^(x·log₂e), whose error grows with |x|."""
    if use_fast_math:
        power = tl.exp2(x * _LOG2_E)
    elif INTERPRETED:
        power = tl.exp(x)
    else:
        power = libdevice.exp(x)
    return power
