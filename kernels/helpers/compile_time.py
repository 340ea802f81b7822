"""What is decided while a kernel compiles."""

from typing import Any

import triton
import triton.language as tl

from tiletune.compat.builtins import triton_builtin


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


@triton_builtin
def constexpr_next_power_of_2(n: tl.constexpr, *, _builder: Any = None) -> tl.constexpr:
    return tl.constexpr(triton.next_power_of_2(_unwrap(n)))


@triton_builtin
def if_mask(mask: Any, val: Any, *, _builder: Any = None) -> Any:
    """`val`, or None if `mask` is None: `tl.load` refuses an `other` without a mask."""
    return tl.constexpr(None) if _unwrap(mask) is None else val


@triton.constexpr_function
def unsigned_like(dtype: tl.dtype) -> tl.dtype:
    return dtype if dtype.is_int1() else tl.dtype(f"uint{dtype.primitive_bitwidth}")


@triton.constexpr_function
def axis_from_front(axis: int | None, rank: int) -> int | None:
    """The interpreter's `tl.reduce` takes no negative axis."""
    return axis + rank if axis is not None and axis < 0 else axis
