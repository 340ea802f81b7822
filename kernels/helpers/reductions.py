"""Reductions along an axis."""

import triton
import triton.language as tl

from tiletune.compat.builtins import interpreted
from tiletune.kernels.helpers.arithmetic import (
    comparable,
    computable,
    maximum,
    maximum_with_index,
    minimum,
    minimum_with_index,
)
from tiletune.kernels.helpers.compile_time import axis_from_front, unsigned_like


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def prod(input: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(computable(input), axis_from_front(axis, len(input.shape)), _multiply)


@triton.jit
def any(a: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Whether an element is not zero."""
    return tl.max((comparable(a) != 0).to(tl.int32), dim) != 0


@triton.jit
def _restore_nans(extremes: tl.tensor, a: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """For the interpreter, where Triton's own reductions skip NaN and any other takes a Python call per element."""
    if a.dtype.is_floating():
        extremes = tl.where(any(comparable(a) != comparable(a), dim), float("nan"), extremes)
    return extremes.to(a.dtype)


@triton.jit
def min2(a: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """NaN if any element is."""
    return _restore_nans(tl.min(comparable(a), dim), a, dim) if interpreted() else tl.reduce(a, dim, minimum)


@triton.jit
def max2(a: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """NaN if any element is."""
    return _restore_nans(tl.max(comparable(a), dim), a, dim) if interpreted() else tl.reduce(a, dim, maximum)


@triton.jit
def min_with_index(value: tl.tensor, index: tl.tensor, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """NaN wins, and a tie goes to the lowest index."""
    value, index = tl.broadcast(value, index)
    value, index = tl.reduce((value, index), axis_from_front(dim, len(value.shape)), minimum_with_index)
    return value, index


@triton.jit
def max_with_index(value: tl.tensor, index: tl.tensor, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """NaN wins, and a tie goes to the lowest index."""
    value, index = tl.broadcast(value, index)
    value, index = tl.reduce((value, index), axis_from_front(dim, len(value.shape)), maximum_with_index)
    return value, index


@triton.jit
def select_one(x: tl.tensor, mask: tl.tensor, dim: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    """The one element along `dim` where `mask` is true, bit for bit."""
    bits = x.to(unsigned_like(x.dtype), bitcast=True)
    return tl.max(tl.where(mask, bits, False), dim, keep_dims=keep_dims).to(bits.dtype).to(x.dtype, bitcast=True)
