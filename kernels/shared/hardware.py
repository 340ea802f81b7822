"""What only some GPUs can do.

Kernels take the constant ARCH: NVIDIA's compute capability, such as 90, or 0 on other GPUs and in the interpreter.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tiletune.compat.direct_launch import HOPPER


@triton.jit
def await_earlier_kernels(ARCH: tl.constexpr) -> None:
    """From Hopper on, a kernel may start while the one before it ends. It must touch no memory before this call."""
    if ARCH >= HOPPER:
        gdc_wait()


@triton.jit
def let_next_kernel_start(ARCH: tl.constexpr) -> None:
    """The next kernel still waits for this one's results, but its launch is out of the way by then.

    An operation's last kernel must not call this: a loop of calls would then time better than a call in a model.
    """
    if ARCH >= HOPPER:
        gdc_launch_dependents()


@triton.jit
def await_product(sums: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Ends a step of a loop whose `tl.dot` takes its first operand from registers.

    On Hopper, Triton 3.6 and 3.7 let the next step overwrite those while the product still reads them. Using
    the sums makes it wait, and this use costs no instruction.
    """
    if ARCH == HOPPER:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], tl.float32, is_pure=True, pack=1)
    return sums
