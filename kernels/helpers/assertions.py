"""Checks that end a launch with an error."""

from typing import Any

import triton
import triton.language as tl

from tiletune.compat.builtins import interpreted, triton_builtin


@triton_builtin
def require(condition: tl.tensor, message: tl.constexpr, *, _builder: Any = None) -> None:
    """A `tl.device_assert` that is never left out. Triton's needs TRITON_DEBUG, and does nothing in the interpreter."""
    handle, text = _builder.to_tensor(condition).handle, tl.constexpr(message).value
    if not interpreted():
        _builder.builder.create_assert(handle, text)
    elif not handle.data.all():
        raise AssertionError(text)


@triton.jit
def device_assert_then(cond: tl.tensor, msg: tl.constexpr, r: tl.tensor) -> tl.tensor:
    """Gives `r`. `cond` is checked in the interpreter, and in a kernel compiled for debugging."""
    if interpreted():
        require(cond, msg)
    else:
        tl.device_assert(cond, msg)
    return r
