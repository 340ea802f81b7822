"""Lets kernels call Python while they compile, as Triton's own builtins do."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import triton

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
