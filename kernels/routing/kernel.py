"""Routing's kernels: a stable counting sort of slots by expert, without atomics.

`route_few` does it all in one launch. Otherwise `count_picks` ranks the slots within each block of tokens, and
`place_picks` adds the slots that come before the block, which it sums itself or reads from `scan_counts`.
`outputs` is the launcher's `Outputs`. Sizes are not specialised on, so a bucket of token counts needs one binary.
"""

import triton
import triton.language as tl

from tiletune.kernels.routing.counts import sum_counts
from tiletune.kernels.routing.picks import live_tokens, pick_experts
from tiletune.kernels.routing.ranks import count_groups, deal, rank_slots
from tiletune.kernels.routing.tables import expert_ids, fill, write_offsets, write_tiles
from tiletune.kernels.shared.floats import round_to
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start


@triton.jit
def _write_summary(
    hist: tl.tensor,
    task: tl.tensor,
    parts: tl.tensor,
    n_slots: tl.tensor,
    outputs: tl.tuple,
    map_length: tl.tensor,
    E: tl.constexpr,
    HEIGHTS: tl.constexpr,
    WITH_HIST: tl.constexpr,
) -> None:
    """One of (HEIGHTS + 1) * parts tasks, which write all that follows from the histogram alone."""
    gates_ptr, slots_ptr, _, hist_ptr, offsets_ptr, tile_offsets_ptr, tile_maps_ptr = outputs
    level, part = task % (HEIGHTS + 1), task // (HEIGHTS + 1)
    if level < HEIGHTS:
        write_tiles(hist, level, part, parts, tile_offsets_ptr, tile_maps_ptr, map_length, E)
    else:
        if WITH_HIST:
            experts = expert_ids(hist.shape[0])
            tl.store(hist_ptr + experts, hist, mask=experts < tl.where(part == 0, E, 0))
        write_offsets(hist, part, offsets_ptr, E)
        used = tl.sum(hist, axis=0)
        fill(slots_ptr, -1, used, n_slots, part, parts)
        fill(gates_ptr, 0, used, n_slots, part, parts)


@triton.jit
def _write_positions(positions: tl.tensor, slots: tl.tensor, weights: tl.tensor, outputs: tl.tuple) -> None:
    tl.store(outputs[0] + positions, weights, mask=positions >= 0)
    tl.store(outputs[1] + positions, slots, mask=positions >= 0)


@triton.jit
def _deal_picks(
    picks: tl.tuple, E_KEPT: tl.constexpr, DTYPE: tl.constexpr, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Drops the experts from E_KEPT on. Packed into one integer, a pick changes threads in one exchange."""
    ids, weights, places = picks
    low = (tl.where(ids < E_KEPT, ids, -1) << 8) | places
    packed = deal((weights.to(tl.int32, bitcast=True).to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64))
    low, weights = packed.to(tl.int32), (packed >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return low >> 8, round_to(weights, DTYPE, ARCH), low & 0xFF


@triton.jit(do_not_specialize=["n_tokens", "row_limit", "map_length"])
def route_few(
    scores_ptr: tl.tensor,
    strides: tl.tuple,
    given_ptr: tl.tensor,
    n_rows_ptr: tl.tensor,
    row_limit: tl.tensor,
    n_tokens: tl.tensor,
    outputs: tl.tuple,
    map_length: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    E_KEPT: tl.constexpr,
    K: tl.constexpr,
    K_PAD: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    KEPT_PAD: tl.constexpr,
    HEIGHTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_earlier_kernels(ARCH)
    # Every program repeats the picking, which is quicker than waiting for another one's result.
    n_live = live_tokens(n_rows_ptr, row_limit)
    picks = pick_experts(
        scores_ptr, strides, given_ptr, 0, n_live, E, E_PAD, E_KEPT, K, K_PAD, WEIGHTS, BLOCK, LANES, ARCH
    )
    ids, weights, places = _deal_picks(picks, E_KEPT, scores_ptr.dtype.element_ty, ARCH)
    if tl.program_id(0) == 0:
        positions = tl.where(ids >= 0, rank_slots(ids, KEPT_PAD, True, ARCH)[1], -1)
        tokens = tl.arange(0, BLOCK * K_PAD) // K_PAD
        tl.store(outputs[2] + tokens * K + places, positions, mask=(tokens < n_tokens) & (places < K))
        _write_positions(positions, tokens * K + places, weights, outputs)
    else:
        hist = tl.sum(count_groups(ids, KEPT_PAD, ARCH)[0], axis=0)
        _write_summary(hist, tl.program_id(0) - 1, 1, n_tokens * K, outputs, map_length, E_KEPT, HEIGHTS, True)


@triton.jit(do_not_specialize=["n_tokens", "row_limit"])
def count_picks(
    scores_ptr: tl.tensor,
    strides: tl.tuple,
    given_ptr: tl.tensor,
    n_rows_ptr: tl.tensor,
    row_limit: tl.tensor,
    n_tokens: tl.tensor,
    ranks_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    E_KEPT: tl.constexpr,
    K: tl.constexpr,
    K_PAD: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    KEPT_PAD: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Writes each slot's weight, its expert with its rank in the block, and the block's slots per expert."""
    await_earlier_kernels(ARCH)
    let_next_kernel_start(ARCH)
    first, n_live = tl.program_id(0) * BLOCK, live_tokens(n_rows_ptr, row_limit)
    picks = pick_experts(
        scores_ptr, strides, given_ptr, first, n_live, E, E_PAD, E_KEPT, K, K_PAD, WEIGHTS, BLOCK, LANES, ARCH
    )
    ids, weights, places = _deal_picks(picks, E_KEPT, scores_ptr.dtype.element_ty, ARCH)
    hist, ranks = rank_slots(ids, KEPT_PAD, False, ARCH)
    tokens = first + tl.arange(0, BLOCK * K_PAD) // K_PAD
    slots, inside = tokens * K + places, (tokens < n_tokens) & (places < K)
    tl.store(ranks_ptr + slots, tl.where(ids >= 0, (ranks << 16) | ids, -1), mask=inside)
    tl.store(weights_ptr + slots, weights, mask=inside)
    tl.store(counts_ptr + tl.program_id(0).to(tl.int64) * KEPT_PAD + expert_ids(KEPT_PAD), hist)


@triton.jit(do_not_specialize=["n_blocks", "n_slots", "map_length"])
def place_picks(
    weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    n_blocks: tl.tensor,
    n_slots: tl.tensor,
    outputs: tl.tuple,
    map_length: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    HEIGHTS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOTS_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SORT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The last `n_blocks` programs place a block's slots each; those before them write the tables.

    ROWS is None after a scan, and otherwise at least `n_blocks`.
    """
    await_earlier_kernels(ARCH)
    tasks, experts = tl.num_programs(0) - n_blocks, expert_ids(E_PAD)
    block, positions_ptr, hist_ptr = tl.program_id(0) - tasks, outputs[2], outputs[3]
    if block < 0:
        if ROWS is None:
            hist = tl.load(hist_ptr + experts, mask=experts < E, other=0)
        else:
            hist = sum_counts(counts_ptr, n_blocks, None, E_PAD, ROWS, WIDTH)[0]
        parts = tasks // (HEIGHTS + 1)
        _write_summary(hist, tl.program_id(0), parts, n_slots, outputs, map_length, E, HEIGHTS, ROWS is not None)
    else:
        lanes = tl.arange(0, SLOTS_PAD)
        slots = tl.max_contiguous(block * SLOTS + lanes, 1)
        inside = (lanes < SLOTS) & (slots < n_slots)
        ranked = tl.load(positions_ptr + slots, mask=inside, other=-1)
        weights = tl.load(weights_ptr + slots, mask=inside)
        if ROWS is None:
            totals = tl.load(hist_ptr + experts, mask=experts < E, other=0)
            before = tl.load(counts_ptr + block.to(tl.int64) * E_PAD + experts)
        else:
            totals, before = sum_counts(counts_ptr, n_blocks, block, E_PAD, ROWS, WIDTH)
        ids = ranked & (E_PAD - 1)
        firsts = tl.gather(tl.cumsum(totals, axis=0) - totals + before, ids, axis=0)
        positions = tl.where(ranked >= 0, firsts + (ranked >> 16), -1)
        tl.debug_barrier()  # Threads that hold copies must have read the ranks that the positions replace.
        tl.store(positions_ptr + slots, positions, mask=inside)
        if SORT:
            # Neighbouring threads then store to neighbouring positions.
            order = tl.sort(ids * SLOTS_PAD + lanes) & (SLOTS_PAD - 1)
            positions, weights = tl.gather(positions, order, axis=0), tl.gather(weights, order, axis=0)
            slots = block * SLOTS + order
        _write_positions(positions, slots, weights, outputs)
