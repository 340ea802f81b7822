"""Counts a block's slots by expert, and ranks each among its expert's.

The ids of 32 slots are turned into a word per bit. One logical operation per bit then compares an id with all 32.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice


@triton.jit
def _count_ones(words: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:
        ones = libdevice.popc(words)
    else:
        words -= (words >> 1) & 0x55555555
        words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
        ones = (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
    return ones


@triton.jit
def deal(tile: tl.tensor) -> tl.tensor:
    """Flattens a tile. The gather moves no element, but makes Triton deal them out anew, one to a thread."""
    return tl.gather(tl.ravel(tile), tl.arange(0, tile.numel), axis=0)


@triton.jit
def count_groups(ids: tl.tensor, E_PAD: tl.constexpr, ARCH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each group's slots per expert, and each slot's rank among its expert's in its group. -1 is not counted."""
    WIDTH: tl.constexpr = 32 if ids.numel > 32 else ids.numel
    ids = tl.reshape(ids, (ids.numel // WIDTH, WIDTH))
    lane_bits = 1 << tl.arange(0, WIDTH)[None, :]
    experts = tl.arange(0, E_PAD)[None, :]
    counted = tl.sum(tl.where(ids >= 0, lane_bits, 0), axis=1, keep_dims=True)
    of_expert, alike = tl.broadcast_to(counted, (ids.shape[0], E_PAD)), counted & (lane_bits - 1)
    for bit in tl.static_range(15):
        if E_PAD >> bit > 1:
            is_set = ids & (1 << bit) != 0
            word = tl.sum(tl.where(is_set, lane_bits, 0), axis=1, keep_dims=True)
            alike &= tl.where(is_set, word, ~word)
            of_expert &= tl.where(experts & (1 << bit) != 0, word, ~word)
    return _count_ones(of_expert, ARCH), tl.ravel(_count_ones(alike, ARCH))


@triton.jit
def rank_slots(
    ids: tl.tensor, E_PAD: tl.constexpr, OVERALL: tl.constexpr, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The slots per expert, and each slot's rank: among its expert's, or if OVERALL among all by (expert, slot)."""
    counts, ranks = count_groups(ids, E_PAD, ARCH)
    hist = tl.sum(counts, axis=0)
    if counts.numel > 16384 and counts.shape[0] > 1 and not OVERALL:
        # The table would not fit in shared memory. So many experts leave room for only a few slots.
        lanes = tl.arange(0, ids.numel)
        ranks = tl.sum(((ids[:, None] == ids[None, :]) & (lanes[:, None] < lanes[None, :])).to(tl.int32), axis=0)
    elif counts.shape[0] > 1 or OVERALL:
        earlier = tl.cumsum(counts, axis=0) - counts
        if OVERALL:
            earlier += (tl.cumsum(hist, axis=0) - hist)[None, :]
        ranks += tl.gather(tl.ravel(earlier), tl.arange(0, ids.numel) // 32 * E_PAD + tl.maximum(ids, 0), axis=0)
    return hist, ranks
