"""A bitonic sort of a tile's rows, which carries an index along with each value."""

import triton
import triton.language as tl

from tiletune.compat.builtins import interpreted
from tiletune.kernels.helpers.arithmetic import comparable
from tiletune.kernels.helpers.compile_time import unsigned_like


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def _partners(tile: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Element i of the result is element i ^ DISTANCE, bit for bit."""
    bits = tile.to(unsigned_like(tile.dtype), bitcast=True)
    pairs = tl.reshape(bits, (tile.numel // (2 * DISTANCE), 2, DISTANCE))
    if interpreted():
        # There `xor_sum` takes a Python call per element. Compiled, a sum would trip TRITON_DEBUG's overflow check.
        others = (tl.sum(pairs.to(tl.uint64), 1, keep_dims=True) - pairs).to(bits.dtype)
    else:
        others = tl.xor_sum(pairs, 1, keep_dims=True) ^ pairs
    return tl.reshape(others, tile.shape).to(tile.dtype, bitcast=True)


@triton.jit
def _precedes(
    a: tl.tensor,
    a_index: tl.tensor,
    b: tl.tensor,
    b_index: tl.tensor,
    rnumel: tl.tensor,
    STABLE: tl.constexpr,
    DESCENDING: tl.constexpr,
) -> tl.tensor:
    a, b = comparable(a), comparable(b)
    if DESCENDING:
        a, b = b, a
    precedes = (a < b) | ((a == a) & (b != b))
    if STABLE:
        precedes |= ((a == b) | ((a != a) & (b != b))) & (a_index < b_index)
    if rnumel is not None:
        precedes = tl.where((a_index < rnumel) == (b_index < rnumel), precedes, a_index < rnumel)
    return precedes


@triton.jit
def sort_with_index(
    x: tl.tensor,
    idxs: tl.tensor,
    rnumel: tl.tensor,
    dim: tl.constexpr = None,
    stable: tl.constexpr = False,
    descending: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Sorts along the last axis, with NaN as the largest value. If `stable`, ties are in the order of their indices.

    Unless `rnumel` is None, the elements whose index is not below it come last.
    """
    x, idxs = tl.broadcast(x, idxs)
    LAST: tl.constexpr = len(x.shape) - 1
    if dim is not None:
        tl.static_assert(dim == LAST or dim == -1, "only the last axis can be sorted")
    places = tl.arange(0, x.shape[LAST])
    for stage in tl.static_range(1, _log2(x.shape[LAST]) + 1):
        # Runs of 2^stage elements are sorted, forwards and backwards in turn.
        for bit in tl.static_range(stage - 1, -1, -1):
            other, other_idxs = _partners(x, 1 << bit), _partners(idxs, 1 << bit)
            is_front = ((places >> bit) ^ (places >> stage)) & 1 == 0
            # Both of a pair must ask the same question, or a tie would lose one of them.
            swaps = _precedes(
                tl.where(is_front, other, x),
                tl.where(is_front, other_idxs, idxs),
                tl.where(is_front, x, other),
                tl.where(is_front, idxs, other_idxs),
                rnumel,
                stable,
                descending,
            )
            x, idxs = tl.where(swaps, other, x), tl.where(swaps, other_idxs, idxs)
    return x, idxs
