"""A prefix across programs in one pass, by decoupled look-back.

A block publishes its own value at once, and its running total when it knows it. To learn that, it walks back over the
blocks before it until one has a running total.
"""

import triton
import triton.language as tl

from tiletune.kernels.helpers.bits import pack_value_flag, unpack_value
from tiletune.kernels.helpers.waiting import wait_for_change

_NOTHING = tl.constexpr(0)
_OWN_VALUE = tl.constexpr(1)
_RUNNING_TOTAL = tl.constexpr(2)
_STATE_BITS = tl.constexpr(3)
_GAVE_UP = tl.constexpr("the look-back scan gave up: has every block with a lower index started?")


@triton.jit
def _publish(
    scratch_ptr: tl.tensor, index: tl.tensor, value: tl.tensor, STATE: tl.constexpr, UNSIGNED: tl.constexpr
) -> None:
    if UNSIGNED.primitive_bitwidth == 64:
        # The state, then a word for each state's value, so that no value changes under a reader.
        tl.atomic_xchg(scratch_ptr + 3 * index + STATE, value.to(UNSIGNED, bitcast=True), sem="relaxed", scope="gpu")
        tl.atomic_xchg(scratch_ptr + 3 * index, STATE, sem="release", scope="gpu")
    else:
        word = pack_value_flag(value, STATE, UNSIGNED, scratch_ptr.dtype.element_ty)
        tl.atomic_xchg(scratch_ptr + index, word, sem="relaxed", scope="gpu")


@triton.jit
def _receive(
    scratch_ptr: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr, UNSIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if UNSIGNED.primitive_bitwidth == 64:
        state = wait_for_change(scratch_ptr + 3 * index, _STATE_BITS, _NOTHING, _GAVE_UP) & _STATE_BITS
        bits = tl.atomic_add(scratch_ptr + 3 * index + state, 0, sem="relaxed", scope="gpu")
        value = bits.to(DTYPE, bitcast=True)
    else:
        word = wait_for_change(scratch_ptr + index, _STATE_BITS, _NOTHING, _GAVE_UP)
        value, state = unpack_value(word, DTYPE, UNSIGNED), word & _STATE_BITS
    return value, state


@triton.jit
def _scan(
    scratch_ptr: tl.tensor, block_value: tl.tensor, index: tl.tensor, combine_fn: tl.constexpr, UNSIGNED: tl.constexpr
) -> tl.tensor:
    # Triton turns an integer argument that is 1 into a constant, which has no dtype.
    block_value = tl.where(True, block_value, block_value)
    DTYPE: tl.constexpr = block_value.dtype
    prefix, total = tl.full((), 0, UNSIGNED).to(DTYPE, bitcast=True), block_value
    if index > 0:
        _publish(scratch_ptr, index, block_value, _OWN_VALUE, UNSIGNED)
        earlier = index - 1
        prefix, state = _receive(scratch_ptr, earlier, DTYPE, UNSIGNED)
        while (state == _OWN_VALUE) & (earlier > 0):
            earlier -= 1
            value, state = _receive(scratch_ptr, earlier, DTYPE, UNSIGNED)
            prefix = combine_fn(value, prefix).to(DTYPE)
        total = combine_fn(prefix, block_value).to(DTYPE)
    _publish(scratch_ptr, index, total, _RUNNING_TOTAL, UNSIGNED)
    return prefix


@triton.jit
def exclusive_scan_decoupled_lookback(
    scratch_base: tl.tensor,
    block_value: tl.tensor,
    index: tl.tensor,
    combine_fn: tl.constexpr,
    DTYPE_VALUE_AS_UINT: tl.constexpr,
    DTYPE_PACK: tl.constexpr,
) -> tl.tensor:
    """The scalars of blocks 0 to `index` - 1, combined in that order. Block 0 gets 0.

    For values of up to 32 bits. The scratch is one zeroed DTYPE_PACK per block.
    """
    tl.static_assert(DTYPE_VALUE_AS_UINT.primitive_bitwidth <= 32, "use exclusive_scan_decoupled_lookback_64")
    tl.static_assert(
        scratch_base.dtype.element_ty.primitive_bitwidth == DTYPE_PACK.primitive_bitwidth,
        "the scratch's elements must be as wide as DTYPE_PACK",
    )
    scratch_ptr = scratch_base.to(tl.pointer_type(DTYPE_PACK))
    return _scan(scratch_ptr, block_value, tl.cast(index, tl.int64), combine_fn, DTYPE_VALUE_AS_UINT)


@triton.jit
def exclusive_scan_decoupled_lookback_64(
    scratch_base: tl.tensor, block_value: tl.tensor, index: tl.tensor, combine_fn: tl.constexpr
) -> tl.tensor:
    """The same for values of 64 bits. The scratch is three zeroed 64-bit words per block."""
    tl.static_assert(scratch_base.dtype.element_ty.primitive_bitwidth == 64, "the scratch's elements must have 64 bits")
    scratch_ptr = scratch_base.to(tl.pointer_type(tl.uint64))
    return _scan(scratch_ptr, block_value, tl.cast(index, tl.int64), combine_fn, tl.uint64)
