"""Attention's kernels. Tensors are seen as [batch, heads, rows, depth]; a packed batch is one batch of all rows."""

import triton
import triton.language as tl

from tiletune.kernels.attention.single_row import KEYS, attend_row, row_start
from tiletune.kernels.attention.softmax import fold_listed, fold_tile, no_sums
from tiletune.kernels.schedulers import count_items, work_item
from tiletune.kernels.shared.floats import round_to
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start


@triton.jit
def _read_within(pointer: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """The host cannot check lengths without waiting for them, so wrong ones are cut to what the tensors hold."""
    return tl.minimum(tl.maximum(tl.load(pointer), lowest), highest).to(tl.int32)


@triton.jit
def _row_pointers(
    source: tl.tensor, strides: tl.tuple, batch: tl.tensor, heads: tl.tensor, rows: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    starts = batch.to(tl.int64) * strides[0] + heads.to(tl.int64) * strides[1] + rows.to(tl.int64) * strides[2]
    return source + starts[:, None] + tl.arange(0, DEPTH).to(tl.int64)[None, :] * strides[3]


@triton.jit(
    do_not_specialize=["n_rows", "layout_heads", "layout_side"],
    do_not_specialize_on_alignment=["cu_seqlens_ptr", "seqused_ptr", "layout_ptr"],
)
def attend(
    q_ptr: tl.tensor,
    k_source: tl.tensor,
    v_source: tl.tensor,
    key_ptrs: tl.tuple,
    out_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    seqused_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    layout_heads: tl.tensor,
    layout_side: tl.tensor,
    n_rows: tl.tensor,
    scale: tl.tensor,
    strides: tl.tuple,
    schedule: tl.tuple,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PACKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    NEGATE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    FORM: tl.constexpr,
    UPCAST: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is TILE_M queries: PACKED heads of one token, then those of the next. `scale` is positive, in base 2."""
    await_earlier_kernels(ARCH)
    for turn in tl.range(count_items(schedule), num_stages=1, disable_licm=True):
        block, head, sequence = work_item(schedule, turn)
        batch, first, room = sequence, 0, n_rows
        if cu_seqlens_ptr is not None:
            batch, first = tl.zeros_like(sequence), _read_within(cu_seqlens_ptr + sequence, 0, n_rows)
            room = _read_within(cu_seqlens_ptr + sequence + 1, first, n_rows) - first
        length = room if seqused_ptr is None else _read_within(seqused_ptr + sequence, 0, room)

        queries, top = block * TILE_M + tl.arange(0, TILE_M), block * TILE_M // PACKED
        positions, heads = queries // PACKED, head * PACKED + queries % PACKED
        is_used = (positions < length)[:, None]
        q_ptrs = _row_pointers(q_ptr, strides[0], batch, heads, first + positions, DEPTH)
        # Past L1, which then keeps what the search for a sequence reads.
        q = tl.load(q_ptrs, mask=is_used, other=0, cache_modifier=".cg")
        if NEGATE:
            q = (q.to(tl.int16, bitcast=True) ^ -0x8000).to(q.dtype, bitcast=True)

        rows = q, positions, scale, top + 1 if CAUSAL else length
        place = batch, head * PACKED // GROUP, first, length
        keys = (k_source, strides[1], n_rows), (v_source, strides[2], n_rows), place
        end = tl.minimum((block * TILE_M + TILE_M - 1) // PACKED + 1, length) if CAUSAL else length
        end, sums = tl.where(top < length, end, 0), no_sums(TILE_M, DEPTH)
        listed_ptr = layout_ptr
        if layout_ptr is None:
            for start in tl.range(0, end, TILE_N, num_stages=STAGES):
                sums = fold_tile(sums, rows, keys, start, TILE_N, FORM, CAUSAL, UPCAST, ARCH)
        else:
            listed_ptr = layout_ptr + ((head % layout_heads).to(tl.int64) * layout_side + top // BLOCK) * layout_side
            end = tl.where(top // BLOCK < layout_side, tl.minimum(end, layout_side * BLOCK), 0)
            sums = fold_listed(sums, rows, keys, listed_ptr, end, BLOCK, TILE_N, FORM, CAUSAL, UPCAST, STAGES, ARCH)

        result = tl.where(is_used, sums[0] * (1 / tl.where(sums[2] == 0, 1, sums[2]))[:, None], 0)
        out_ptrs = _row_pointers(out_ptr, strides[3], batch, heads, first + positions, DEPTH)
        tl.store(out_ptrs, round_to(result, q.dtype, ARCH), mask=(positions < room)[:, None])

        # A hidden key's zero weight can change a row only by making it NaN, so only a tile with a NaN is redone.
        if CAUSAL:
            has_nan = tl.max(tl.max((result != result).to(tl.int32), 1), 0)
            count = tl.minimum(length * PACKED - block * TILE_M, TILE_M) * has_nan
            for query in tl.range(block * TILE_M, block * TILE_M + count, num_stages=1, disable_licm=True):
                tl.debug_barrier()  # Other threads have stored this row.
                position, own_head = query // PACKED, head * PACKED + query % PACKED
                starts = (
                    row_start(q_ptr, strides[0], batch, own_head, first + position),
                    row_start(key_ptrs[0], strides[1], batch, own_head // GROUP, first),
                    row_start(key_ptrs[1], strides[2], batch, own_head // GROUP, first),
                    row_start(out_ptr, strides[3], batch, own_head, first + position),
                )
                seen, signed = tl.minimum(position + 1, end), -scale if NEGATE else scale
                attend_row(
                    starts, strides, tl.arange(0, KEYS), tl.arange(0, DEPTH), listed_ptr, seen, signed, BLOCK, ARCH
                )


@triton.jit(do_not_specialize=["batches", "n_rows"], do_not_specialize_on_alignment=["cu_seqlens_ptr"])
def clear_margins(
    out_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    batches: tl.tensor,
    n_rows: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Zeroes the rows before a packed batch's first sequence, and after its last."""
    let_next_kernel_start(ARCH)
    await_earlier_kernels(ARCH)
    first = _read_within(cu_seqlens_ptr, 0, n_rows).to(tl.int64) * width
    used = _read_within(cu_seqlens_ptr + batches, 0, n_rows).to(tl.int64) * width - first
    spare = n_rows.to(tl.int64) * width - tl.maximum(used, 0)
    for start in range(tl.program_id(0).to(tl.int64) * CHUNK, spare, tl.num_programs(0).to(tl.int64) * CHUNK):
        elements = start + tl.arange(0, CHUNK)
        tl.store(out_ptr + elements + tl.where(elements < first, 0, tl.maximum(used, 0)), 0, mask=elements < spare)
