"""What only some GPUs can do. Kernels take the architecture as the constant ARCH."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tiletune.client.probe import interpreting

_HOPPER = tl.constexpr(90)


@functools.cache
def launch_options(device: torch.device) -> dict[str, Any]:
    """For kernels that begin with `await_earlier_kernels`. `device` is the current one.

    ARCH is NVIDIA's compute capability, such as 90, or 0 on other GPUs and in the interpreter.
    """
    target = None if interpreting() else triton.runtime.driver.active.get_current_target()
    arch = target.arch if target and target.backend == "cuda" else 0
    return {"ARCH": arch, "launch_pdl": True} if arch >= _HOPPER.value else {"ARCH": arch}


@triton.jit
def await_earlier_kernels(ARCH: tl.constexpr) -> None:
    """From Hopper on, a kernel may start while the one before it ends. It must touch no memory before this call."""
    if ARCH >= _HOPPER:
        gdc_wait()


@triton.jit
def let_next_kernel_start(ARCH: tl.constexpr) -> None:
    """The next kernel still waits for this one's results, but its launch is out of the way by then.

    An operation's last kernel must not call this: a loop of calls would then time better than a call in a model.
    """
    if ARCH >= _HOPPER:
        gdc_launch_dependents()
