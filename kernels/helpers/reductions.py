"""Reductions along an axis."""

import triton
import triton.language as tl

from tiletune.kernels.helpers.arithmetic import maximum, minimum
from tiletune.kernels.helpers.compile_time import INTERPRETED


@triton.jit
def any(a: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Whether an element is not zero."""
    return tl.max((a != 0).to(tl.int32), dim) != 0


@triton.jit
def _restore_nans(extremes: tl.tensor, a: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """For the interpreter, where Triton's own reductions skip NaN and any other takes a Python call per element."""
    if a.dtype.is_floating():
        extremes = tl.where(any(a != a, dim), float("nan"), extremes)
    return extremes.to(a.dtype)


@triton.jit
def min2(a: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """NaN if any element is."""
    return _restore_nans(tl.min(a, dim), a, dim) if INTERPRETED else tl.reduce(a, dim, minimum)


@triton.jit
def max2(a: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """NaN if any element is."""
    return _restore_nans(tl.max(a, dim), a, dim) if INTERPRETED else tl.reduce(a, dim, maximum)
