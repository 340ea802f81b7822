"""Routing's kernels: a stable counting sort of slots by expert, without atomics.

`route_few` does it all in one launch. Otherwise `count_picks` ranks the slots within each block of tokens, and
`place_picks` adds the slots that come before the block, which it sums itself or reads from `scan_counts`.
Sizes are not specialised on, so one binary serves every token count.
"""

import triton
import triton.language as tl

from tiletune.kernels.routing.picks import pick_experts
from tiletune.kernels.routing.tables import write_tables


@triton.jit
def _live_tokens(n_rows_ptr: tl.tensor, limit: tl.tensor) -> tl.tensor:
    if n_rows_ptr is not None:
        limit = tl.minimum(tl.load(n_rows_ptr), limit)
    return limit


@triton.jit
def _flat_slots(tokens: tl.tensor, places: tl.tensor, n_tokens: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Each pick's slot; -1 for padding."""
    return tl.ravel(tl.where((tokens[:, None] < n_tokens) & (places < K), tokens[:, None] * K + places, -1))


@triton.jit
def _write_positions(
    positions: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    used: tl.tensor,
    gates_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
) -> None:
    tl.store(positions_ptr + slots, positions, mask=slots >= 0)
    tl.store(slots_ptr + positions, slots, mask=positions >= 0)
    tl.store(gates_ptr + positions, weights, mask=positions >= 0)
    # There are as many positions as slots, so each slot can clear the unused position of its own number.
    tl.store(slots_ptr + slots, -1, mask=slots >= used)
    tl.store(gates_ptr + slots, 0.0, mask=slots >= used)


@triton.jit(do_not_specialize=["n_tokens", "row_limit", "map_length"])
def route_few(
    logits_ptr: tl.tensor,
    given_ptr: tl.tensor,
    n_rows_ptr: tl.tensor,
    n_tokens: tl.tensor,
    row_limit: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    gates_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    hist_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tile_offsets_ptr: tl.tensor,
    tile_maps_ptr: tl.tensor,
    map_length: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    E_KEPT: tl.constexpr,
    K: tl.constexpr,
    K_PAD: tl.constexpr,
    SOFTMAX_FIRST: tl.constexpr,
    HEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Every program repeats the picking, which is quicker than waiting for another one's result.
    tokens = tl.arange(0, BLOCK)
    live = _live_tokens(n_rows_ptr, row_limit)
    ids, weights, places = pick_experts(
        logits_ptr, given_ptr, tokens, live, token_stride, expert_stride, E, E_PAD, E_KEPT, K, K_PAD, SOFTMAX_FIRST
    )
    # Summed before flattening: Triton 3.6 can miscompile the sum of a flattened tile that threads hold copies of.
    used = tl.sum(tl.sum((ids >= 0).to(tl.int32), axis=1), axis=0)
    ids = tl.ravel(ids)
    task = tl.program_id(0)
    if task == HEIGHTS:
        keys = tl.where(ids >= 0, ids, E) * (BLOCK * K_PAD) + tl.arange(0, BLOCK * K_PAD)
        positions = tl.where(ids >= 0, tl.sum((keys[:, None] < keys[None, :]).to(tl.int32), axis=0), -1)
        slots = _flat_slots(tokens, places, n_tokens, K)
        _write_positions(positions, slots, tl.ravel(weights), used, gates_ptr, slots_ptr, positions_ptr)
    else:
        experts = tl.arange(0, E_PAD)
        hist = tl.sum((ids[:, None] == experts[None, :]).to(tl.int32), axis=0)
        if task == 0:
            tl.store(hist_ptr + experts, hist, mask=experts < E_KEPT)
        write_tables(
            hist, task, offsets_ptr, tile_offsets_ptr, tile_maps_ptr, map_length, E_KEPT, HEIGHTS, BLOCK * K_PAD
        )


@triton.jit(do_not_specialize=["n_tokens", "row_limit"])
def count_picks(
    logits_ptr: tl.tensor,
    given_ptr: tl.tensor,
    n_rows_ptr: tl.tensor,
    n_tokens: tl.tensor,
    row_limit: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    ranks_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    E_KEPT: tl.constexpr,
    K: tl.constexpr,
    K_PAD: tl.constexpr,
    SOFTMAX_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each slot's weight, its expert with its rank in the block, and the block's slots per expert."""
    block = tl.program_id(0)
    experts = tl.arange(0, E_PAD)
    counts_ptr += block.to(tl.int64) * E_KEPT
    tl.store(counts_ptr + experts, 0, mask=experts < E_KEPT)

    tokens = block * BLOCK + tl.arange(0, BLOCK)
    live = _live_tokens(n_rows_ptr, row_limit)
    ids, weights, places = pick_experts(
        logits_ptr, given_ptr, tokens, live, token_stride, expert_stride, E, E_PAD, E_KEPT, K, K_PAD, SOFTMAX_FIRST
    )
    ids = tl.ravel(ids)
    # One pass over all pairs counts both an expert's slots (low half) and those before this one (high half).
    lanes = tl.arange(0, BLOCK * K_PAD)
    votes = tl.where(lanes[:, None] < lanes[None, :], 0x10001, 1)
    tally = tl.sum(tl.where(ids[:, None] == ids[None, :], votes, 0), axis=0)
    ranks = tally >> 16
    slots = _flat_slots(tokens, places, n_tokens, K)
    tl.store(ranks_ptr + slots, tl.where(ids >= 0, (ranks << 16) | ids, -1), mask=slots >= 0)
    tl.store(weights_ptr + slots, tl.ravel(weights), mask=slots >= 0)
    tl.debug_barrier()  # Other threads wrote the zeros that these counts replace.
    tl.store(counts_ptr + ids, tally & 0xFFFF, mask=(ids >= 0) & (ranks == 0))


@triton.jit(do_not_specialize=["n_blocks"])
def scan_counts(
    counts_ptr: tl.tensor,
    before_ptr: tl.tensor,
    hist_ptr: tl.tensor,
    n_blocks: tl.tensor,
    E: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For each block and expert, the slots of that expert in earlier blocks."""
    experts = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, n_blocks, ROWS):
        blocks = start + tl.arange(0, ROWS)[:, None]
        cells = blocks.to(tl.int64) * E + experts[None, :]
        inside = (blocks < n_blocks) & (experts[None, :] < E)
        counts = tl.load(counts_ptr + cells, mask=inside, other=0)
        tl.store(before_ptr + cells, total[None, :] + tl.cumsum(counts, axis=0) - counts, mask=inside)
        total += tl.sum(counts, axis=0)
    tl.store(hist_ptr + experts, total, mask=experts < E)


@triton.jit(do_not_specialize=["n_blocks", "n_slots", "map_length"])
def place_picks(
    ranks_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    n_blocks: tl.tensor,
    n_slots: tl.tensor,
    gates_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    hist_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tile_offsets_ptr: tl.tensor,
    tile_maps_ptr: tl.tensor,
    map_length: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    HEIGHTS: tl.constexpr,
    CHUNK: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOTS_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    SCANNED: tl.constexpr,
) -> None:
    """The last `n_blocks` programs place a block's slots each; those before them write the tables."""
    task = tl.program_id(0)
    block = task - (tl.num_programs(0) - n_blocks)
    experts = tl.arange(0, E_PAD)
    lanes = tl.arange(0, SLOTS_PAD)
    slots = tl.maximum(block, -1) * SLOTS + lanes
    slots = tl.where((lanes < SLOTS) & (slots < n_slots), slots, -1)
    packed = tl.load(ranks_ptr + slots, mask=slots >= 0, other=-1)
    weights = tl.load(weights_ptr + slots, mask=slots >= 0)

    if SCANNED:
        hist = tl.load(hist_ptr + experts, mask=experts < E, other=0)
        before = tl.load(counts_ptr + tl.maximum(block, 0).to(tl.int64) * E + experts, mask=experts < E, other=0)
    else:
        all_sums = tl.zeros((ROWS, E_PAD), tl.int32)
        earlier_sums = tl.zeros((ROWS, E_PAD), tl.int32)
        for start in tl.range(0, n_blocks, ROWS):
            rows = start + tl.arange(0, ROWS)[:, None]
            inside = (rows < n_blocks) & (experts[None, :] < E)
            counts = tl.load(counts_ptr + rows * E + experts[None, :], mask=inside, other=0)
            all_sums += counts
            earlier_sums += tl.where(rows < block, counts, 0)
        hist, before = tl.sum(all_sums, axis=0), tl.sum(earlier_sums, axis=0)
        if task == 0:
            tl.store(hist_ptr + experts, hist, mask=experts < E)

    if block < 0:
        write_tables(hist, task, offsets_ptr, tile_offsets_ptr, tile_maps_ptr, map_length, E, HEIGHTS, CHUNK)
    else:
        firsts = tl.cumsum(hist, axis=0) - hist + before
        ids = tl.where(packed >= 0, packed & 0xFFFF, 0)
        positions = tl.where(packed >= 0, tl.gather(firsts, ids, axis=0) + (packed >> 16), -1)
        _write_positions(positions, slots, weights, tl.sum(hist, axis=0), gates_ptr, slots_ptr, positions_ptr)
