"""Elementwise operations."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tiletune.compat.builtins import interpreted
from tiletune.kernels.helpers.compile_time import unsigned_like

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def promote_to_tensor(x: tl.tensor) -> tl.tensor:
    """A scalar becomes a tile of one element. A tile stays as it is."""
    return tl.where(tl.full((1,), True, tl.int1), x, x)


@triton.constexpr_function
def is_floating(x: tl.tensor) -> bool:
    return bool(x.dtype.is_floating()) if isinstance(x, tl.tensor) else isinstance(x, float)


@triton.constexpr_function
def _is_bf16(x: tl.tensor) -> bool:
    return isinstance(x, tl.tensor) and bool(x.dtype.is_bf16())


@triton.jit
def comparable(x: tl.tensor) -> tl.tensor:
    """The interpreter compares bf16 as if its bits were an integer."""
    if interpreted() and x.dtype.is_bf16():
        x = x.to(tl.float32)
    return x


@triton.jit
def computable(x: tl.tensor) -> tl.tensor:
    """Refuses bf16 in the interpreter, which would add and multiply its bits as integers."""
    if interpreted():
        tl.static_assert(not _is_bf16(x), "Triton's interpreter has no bf16 arithmetic; convert the values to fp32")
    return x


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN if either is."""
    # The selections cost nothing, and give the operands the one type that arithmetic on them would.
    a, b = tl.where(True, a, b), tl.where(False, a, b)
    return tl.minimum(comparable(a), comparable(b), propagate_nan=tl.PropagateNan.ALL).to(a.dtype)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN if either is."""
    a, b = tl.where(True, a, b), tl.where(False, a, b)
    return tl.maximum(comparable(a), comparable(b), propagate_nan=tl.PropagateNan.ALL).to(a.dtype)


@triton.jit
def minimum_with_index(
    a_value: tl.tensor, a_index: tl.tensor, b_value: tl.tensor, b_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """NaN wins, and a tie goes to the lower index."""
    a, b = comparable(tl.where(True, a_value, b_value)), comparable(tl.where(False, a_value, b_value))
    a_wins = tl.where((a == b) | ((a != a) & (b != b)), a_index < b_index, (a < b) | (a != a))
    return tl.where(a_wins, a_value, b_value), tl.where(a_wins, a_index, b_index)


@triton.jit
def maximum_with_index(
    a_value: tl.tensor, a_index: tl.tensor, b_value: tl.tensor, b_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """NaN wins, and a tie goes to the lower index."""
    a, b = comparable(tl.where(True, a_value, b_value)), comparable(tl.where(False, a_value, b_value))
    a_wins = tl.where((a == b) | ((a != a) & (b != b)), a_index < b_index, (a > b) | (a != a))
    return tl.where(a_wins, a_value, b_value), tl.where(a_wins, a_index, b_index)


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    a, b = tl.where(True, a, b), tl.where(False, a, b)
    # On magnitudes, as a signed division of the lowest integer by -1 is undefined.
    UNSIGNED: tl.constexpr = unsigned_like(a.dtype)
    dividend, divisor = tl.abs(a).to(UNSIGNED), tl.abs(tl.where(b == 0, 1, b)).to(UNSIGNED)
    quotient, rest = dividend // divisor, dividend % divisor
    signs_differ = (a < 0) != (b < 0)
    quotient = tl.where(signs_differ, tl.add(quotient, rest != 0, sanitize_overflow=False), quotient).to(a.dtype)
    rest = tl.where(signs_differ & (rest != 0), divisor - rest, rest).to(a.dtype)
    quotient = tl.where(signs_differ, tl.sub(0, quotient, sanitize_overflow=False), quotient)
    return tl.where(b == 0, 0, quotient), tl.where(b < 0, tl.sub(0, rest, sanitize_overflow=False), rest)


@triton.jit
def div_floor_integer(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's `a // b`, where Triton's rounds to zero. 0 if `b` is."""
    return _divide(a, b)[0]


@triton.jit
def remainder_integer(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's `a % b`, which has the sign of `b`. 0 if `b` is."""
    return _divide(a, b)[1]


@triton.jit
def exp(x: tl.tensor, use_fast_math: tl.constexpr) -> tl.tensor:
    """Of fp32 or fp64. The fast form is 2^(x·log₂e), whose error grows with |x|."""
    if use_fast_math:
        power = tl.exp2(x * _LOG2_E)
    elif interpreted():
        power = tl.exp(x)
    else:
        power = libdevice.exp(x)
    return power


@triton.jit
def randint64(seed: tl.tensor, offset: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """An int64 in [low, high) for each offset: 64 bits of Philox, modulo the range."""
    lower, upper, _, _ = tl.randint4x(seed, tl.where(True, offset, offset))
    bits = lower.to(tl.uint64) | (upper.to(tl.uint64) << 32)
    first = tl.cast(low, tl.int64).to(tl.uint64)
    span = tl.cast(high, tl.int64).to(tl.uint64) - first
    # The whole range of int64 has a span of 2⁶⁴, which wraps to 0.
    return (first + tl.where(span == 0, bits, bits % tl.maximum(span, 1))).to(tl.int64)
