"""What is decided while a kernel compiles."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import triton
import triton.language as tl

Result = TypeVar("Result")


@triton.constexpr_function
def interpreted() -> bool:
    """Not a constant, which would give a kernel that uses these helpers another build hash in the interpreter."""
    return bool(triton.knobs.runtime.interpret)


def triton_builtin(f: Callable[..., Result]) -> Callable[..., Result]:
    """Lets a kernel call `f`, as Python, while it compiles. `_builder` gets what Triton's builtins call `_semantic`."""

    @functools.wraps(f)
    def builtin(*args: Any, _semantic: Any = None, **kwargs: Any) -> Result:
        if _semantic is None and interpreted():
            # The interpreter hands it to Triton's own builtins only.
            from triton.runtime.interpreter import interpreter_semantic as _semantic  # type: ignore[no-redef]
        return f(*args, **{"_builder": _semantic, **kwargs})

    # The compiler passes `_semantic` only if the signature names it.
    signature = inspect.signature(builtin, follow_wrapped=False)
    vars(builtin).update(__triton_builtin__=True, __signature__=signature, signature=signature)
    return builtin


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
