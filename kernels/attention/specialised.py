"""Attention on Hopper, for equal lengths and no layout. One warp loads, and each group takes a strip of a tile.

A group asks for the next scores before it adds the last weighted values, so its softmax overlaps with products.
"""

import triton.language as tl

from tiletune.compat import gluon
from tiletune.compat.direct_launch import HOPPER
from tiletune.compat.gluon import gl, hopper
from tiletune.kernels.attention.single_row import KEYS, attend_row, row_start
from tiletune.kernels.attention.softmax import LOWEST
from tiletune.kernels.schedulers.items import alternating_item, count_items
from tiletune.kernels.shared.warp_groups import (
    STRIP,
    await_full,
    fill,
    make_ring,
    release,
    round_pairs,
    store_tile,
    sums_layout,
    tile_layout,
)

_ROW_LAYOUT = tl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _tile(rings: tl.tuple, schedule: tl.tuple, turn: tl.tensor, length: tl.tensor, CAUSAL: tl.constexpr) -> tl.tuple:
    """Its batch, head and first row, and the number of its last tile of keys."""
    HEIGHT: tl.constexpr = rings[0][0].shape[0] * STRIP
    block, head, batch = alternating_item(schedule, turn)
    TILE: tl.constexpr = rings[1][0].shape[1]
    gl.static_assert(HEIGHT == TILE or not CAUSAL)
    return batch, head, block * HEIGHT, block if CAUSAL else (length - 1) // TILE


@gluon.jit
def _load(
    sources: tl.tuple, rings: tl.tuple, schedule: tl.tuple, length: tl.tensor, GROUP: tl.constexpr, CAUSAL: tl.constexpr
) -> None:
    """From the last keys to the first, and the keys a step ahead of their values."""
    STRIPS: tl.constexpr = rings[0][0].shape[0]
    TILE: tl.constexpr = rings[1][0].shape[1]
    count = 0
    for turn in range(count_items(schedule)):
        batch, head, top, last = _tile(rings, schedule, turn, length, CAUSAL)
        fill(rings[1], count, sources[1], (batch, head // GROUP, last * TILE, 0))
        for strip in gl.static_range(STRIPS):
            fill(rings[0], STRIPS * turn + strip, sources[0], (batch, head, top + strip * STRIP, 0))
        for start in range(last * TILE, -1, -TILE):
            if start > 0:
                fill(rings[1], count + 1, sources[1], (batch, head // GROUP, start - TILE, 0))
            fill(rings[2], count, sources[2], (batch, head // GROUP, start, 0))
            count += 1


@gluon.jit
def _ask_for_scores(q: tl.tensor, k_ring: tl.tuple, stage: tl.tensor) -> tl.tensor:
    TILE: tl.constexpr = k_ring[0].shape[1]
    none = gl.zeros((STRIP, TILE), gl.float32, sums_layout(TILE))
    return hopper.warpgroup_mma(q, k_ring[0].index(stage).permute((1, 0)), none, use_acc=False, is_async=True)


@gluon.jit
def _weigh(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tl.tuple:
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + gl.sum(weights, 1)


@gluon.jit
def _as_operand(weights: tl.tensor, values: tl.tensor, q: tl.tensor) -> tl.tensor:
    return gl.convert_layout(round_pairs(weights, q), gl.DotOperandLayout(0, values.type.layout, 2))


@gluon.jit
def _scale_rows(values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return values * gl.convert_layout(factors, gl.SliceLayout(1, values.type.layout))[:, None]


@gluon.jit
def _weighted_values(
    rings: tl.tuple, q_stage: tl.tensor, count: tl.tensor, last: tl.tensor, last_seen: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Of one strip of queries. Only the last tile of keys needs a mask, and `last_seen` counts from its start."""
    TILE: tl.constexpr = rings[1][0].shape[1]
    q, k_ring, v_ring = rings[0][0].index(q_stage), rings[1], rings[2]
    k_stage = await_full(k_ring, count)
    scores = hopper.warpgroup_mma_wait(0, deps=[_ask_for_scores(q, k_ring, k_stage)])
    release(k_ring, k_stage)
    keys = gl.arange(0, TILE, gl.SliceLayout(0, sums_layout(TILE)))[None, :]
    peak = gl.full((STRIP,), LOWEST, gl.float32, gl.SliceLayout(1, sums_layout(TILE)))
    weights, decay, peak, total = _weigh(gl.where(keys <= last_seen, scores, -float("inf")), peak, peak * 0, scale)
    DEPTH: tl.constexpr = q.shape[1]
    values = gl.zeros((STRIP, DEPTH), gl.float32, sums_layout(DEPTH))
    rounded = _as_operand(weights, values, q)
    for earlier in range(count, count + last):
        k_stage = await_full(k_ring, earlier + 1)
        scoring = _ask_for_scores(q, k_ring, k_stage)
        v_stage = await_full(v_ring, earlier)
        summing = hopper.warpgroup_mma(rounded, v_ring[0].index(v_stage), values, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
        release(k_ring, k_stage)
        weights, decay, peak, total = _weigh(scores, peak, total, scale)
        # ptxas would put the next wait before the softmax, but it moves nothing across a barrier's loop.
        total = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], gl.float32, is_pure=False, pack=1)
        await_full(v_ring, earlier)
        values = hopper.warpgroup_mma_wait(0, deps=[summing, rounded])[0]
        release(v_ring, v_stage)
        rounded, values = _as_operand(weights, values, q), _scale_rows(values, decay)
    release(rings[0], q_stage)
    v_stage = await_full(v_ring, count + last)
    values = hopper.warpgroup_mma(rounded, v_ring[0].index(v_stage), values)
    release(v_ring, v_stage)
    return _scale_rows(values, 1 / gl.where(total == 0, 1, total))


@gluon.jit
def _attend(
    out_target: tl.tensor,
    rings: tl.tuple,
    buffers: tl.tensor,
    tensors: tl.tuple,
    schedule: tl.tuple,
    length: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    OWN: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = rings[0][0].shape[0]
    TILE: tl.constexpr = rings[1][0].shape[1]
    count = 0
    for turn in range(count_items(schedule)):
        batch, head, top, last = _tile(rings, schedule, turn, length, CAUSAL)
        top, end = top + OWN * STRIP, count + last + 1
        if STRIPS > 2:
            # Usual lengths are no multiple of such a tile. A strip past the end goes through just one tile of keys.
            last = gl.where(top < length, last, 0)
            for unneeded in range(count, end - last - 1):
                release(rings[1], await_full(rings[1], unneeded))
                release(rings[2], await_full(rings[2], unneeded))
        rows = OWN * STRIP + gl.arange(0, STRIP, gl.SliceLayout(1, sums_layout(TILE)))
        last_seen = rows[:, None] if CAUSAL else (length - 1) % TILE
        q_stage = await_full(rings[0], STRIPS * turn + OWN)
        result, count = _weighted_values(rings, q_stage, end - last - 1, last, last_seen, scale), end
        # A hidden key's zero weight can change a row only by making it NaN, so only a strip with a NaN is redone.
        checksum = gl.sum(gl.sum(result, 1), 0) if CAUSAL else 0.0
        if checksum == checksum:
            store_tile(out_target, (batch, head, top, 0), result.to(out_target.dtype), buffers.index(OWN), 0)
        elif CAUSAL:
            keys = gl.arange(0, KEYS, gl.SliceLayout(1, _ROW_LAYOUT))
            columns = gl.arange(0, result.shape[1], gl.SliceLayout(0, _ROW_LAYOUT))
            for position in range(top, gl.minimum(top + STRIP, length)):
                starts = (
                    row_start(tensors[0][0], tensors[1][0], batch, head, position),
                    row_start(tensors[0][1], tensors[1][1], batch, head // GROUP, 0),
                    row_start(tensors[0][2], tensors[1][2], batch, head // GROUP, 0),
                    row_start(tensors[0][3], tensors[1][3], batch, head, position),
                )
                attend_row(starts, tensors[1], keys, columns, None, position + 1, scale, 0, HOPPER)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["length"])
def attend_in_groups(
    q_source: tl.tensor,
    k_source: tl.tensor,
    v_source: tl.tensor,
    out_target: tl.tensor,
    tensors: tl.tuple,
    schedule: tl.tuple,
    length: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    STRIPS: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`tensors` holds the same four as pointers, and then their strides. `scale` is positive, in base 2."""
    DEPTH: tl.constexpr = q_source.block_shape[3]
    q_ring = make_ring(q_source, STRIPS, 1, 1)
    rings = q_ring, make_ring(k_source, STAGES, 1, STRIPS), make_ring(v_source, STAGES, 1, STRIPS)
    buffers = gl.allocate_shared_memory(q_source.dtype, [STRIPS, STRIP, DEPTH], tile_layout(DEPTH))
    if STRIPS == 2:
        gl.warp_specialize(
            [
                (_attend, (out_target, rings, buffers, tensors, schedule, length, scale, GROUP, CAUSAL, 0)),
                (_attend, (out_target, rings, buffers, tensors, schedule, length, scale, GROUP, CAUSAL, 1)),
                (_load, ((q_source, k_source, v_source), rings, schedule, length, GROUP, CAUSAL)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (out_target, rings, buffers, tensors, schedule, length, scale, GROUP, CAUSAL, 0)),
                (_attend, (out_target, rings, buffers, tensors, schedule, length, scale, GROUP, CAUSAL, 1)),
                (_attend, (out_target, rings, buffers, tensors, schedule, length, scale, GROUP, CAUSAL, 2)),
                (_load, ((q_source, k_source, v_source), rings, schedule, length, GROUP, CAUSAL)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
