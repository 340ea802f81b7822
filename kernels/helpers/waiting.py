"""Waits for other programs, but not for ever.

One thread performs a scalar atomic, and shares its result with the program's others behind a barrier.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda, hip

from tiletune.compat.builtins import interpreted, triton_builtin
from tiletune.kernels.helpers.assertions import require

# A time, as the rate of polls depends on how many programs wait.
_PATIENCE_NS = tl.constexpr(30 * 10**9)
_NS_PER_AMD_TICK = 10
_PHASE = tl.constexpr(1 << 31)


@triton_builtin
def _nanoseconds(*, _builder: Any = None) -> tl.tensor:
    if interpreted():
        return _builder.to_tensor(0)
    if _builder.builder.options.backend_name == "hip":
        return _builder.mul(hip.memrealtime(_semantic=_builder), _NS_PER_AMD_TICK, False)
    return cuda.globaltimer(_semantic=_builder)


@triton.jit
def wait_for_change(word_ptr: tl.tensor, BITS: tl.constexpr, old_bits: tl.tensor, MESSAGE: tl.constexpr) -> tl.tensor:
    """Acquires the word once its BITS are no longer `old_bits`. If that takes too long, the launch fails."""
    word = tl.atomic_add(word_ptr, 0, sem="acquire", scope="gpu")
    started = _nanoseconds()
    while word & BITS == old_bits:
        # Not in the loop's condition: each warp reads its own time, and all must meet at the barrier in the atomic.
        # The interpreter runs one program at a time, so nothing can change while it waits.
        require(_nanoseconds() - started < (0 if interpreted() else _PATIENCE_NS), MESSAGE)
        word = tl.atomic_add(word_ptr, 0, sem="acquire", scope="gpu")
    return word


@triton.jit
def x_grid_barrier(sem: tl.tensor) -> None:
    """Waits for all programs that differ from this one only along axis 0, and makes their writes visible.

    `sem` points to 32 bits of their own, which start as 0 or 0x80000000 and are left as one of the two.
    """
    tl.static_assert(sem.dtype.element_ty.primitive_bitwidth == 32, "the semaphore must have 32 bits")
    word_ptr = sem.to(tl.pointer_type(tl.uint32))
    # The shares add up to the top bit, so the last arrival flips it and clears the rest.
    share = tl.where(tl.program_id(0) == 0, _PHASE - (tl.num_programs(0) - 1).to(tl.uint32), 1)
    tl.debug_barrier()
    before = tl.atomic_add(word_ptr, share, sem="release", scope="gpu")
    wait_for_change(word_ptr, _PHASE, before & _PHASE, "x_grid_barrier gave up: do all its programs run at once?")
    tl.debug_barrier()
