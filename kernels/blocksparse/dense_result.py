"""The kernels for a sparse matrix times a dense one."""

import triton
import triton.language as tl

from tiletune.kernels import helpers
from tiletune.kernels.blocksparse.tiles import (
    accumulate,
    block_pointers,
    fetch_entries,
    keep,
    no_sums,
    read_entries,
    scheduled_task,
    spread,
    upright,
)
from tiletune.kernels.schedulers import count_items
from tiletune.kernels.shared.hardware import await_earlier_kernels
from tiletune.kernels.shared.tile_io import POINTER, load_box, matrix_start, store_box


@triton.jit(do_not_specialize=["tasks_at", "task_step"])
def row_product(
    sparse_source: tl.tensor,
    dense_source: tl.tensor,
    out_source: tl.tensor,
    table_ptr: tl.tensor,
    tasks_at: tl.tensor,
    task_step: tl.tensor,
    schedule: tl.tuple,
    n: tl.tensor,
    strides: tl.tuple,
    BLOCK: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SWAP: tl.constexpr,
    PRECISION: tl.constexpr,
    SPARSE_FORM: tl.constexpr,
    DENSE_FORM: tl.constexpr,
    OUT_FORM: tl.constexpr,
    PERSISTENT: tl.constexpr,
    SPLIT: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is one block row by TILE_N columns. Each step reads the next one's entry, so no load waits for it."""
    await_earlier_kernels(ARCH)
    sparse, dense = (sparse_source, strides[0], None, None), (dense_source, strides[1], None, n)
    out = out_source, strides[2], None, n
    tasks = table_ptr + tasks_at, task_step
    STEPS: tl.constexpr = BLOCK // TILE_K
    sums = no_sums(BLOCK, TILE_N, SWAP)
    if not PERSISTENT:
        batch, left, head, row, first, count = scheduled_task(tasks, schedule, 0)
        column, place = tl.load(table_ptr + first), tl.load(table_ptr + first + 1)
        left, fetched = left.to(tl.int64) * TILE_N, fetch_entries(table_ptr + first, 2 * count)
        for step in tl.range(count * STEPS, num_stages=STAGES):
            within = step % STEPS * TILE_K
            a = load_box(sparse, (batch, place, 0, within), BLOCK, TILE_K, SPARSE_FORM)
            b = load_box(dense, (batch, head, column.to(tl.int64) * BLOCK + within, left), TILE_K, TILE_N, DENSE_FORM)
            entry_ptr = table_ptr + first + (step + 1) // STEPS * 2
            column, place = tl.load(entry_ptr), tl.load(entry_ptr + 1)
            sums = accumulate(sums, a, b, SWAP, PRECISION)
        store_box(out, (batch, head, row.to(tl.int64) * BLOCK, left), upright(sums, SWAP), OUT_FORM)
        keep(fetched)
    else:
        # One loop over the steps of all this program's tiles keeps the pipeline full from one tile to the next.
        total, n_turns = 0, count_items(schedule)
        for some in range(0, n_turns, 32):
            turns = some + tl.arange(0, 32)
            counts = scheduled_task(tasks, schedule, tl.minimum(turns, n_turns - 1))[5]
            total += tl.sum(tl.where(turns < n_turns, tl.maximum(counts * STEPS, 1), 0))
        turn, step, steps = 0, 0, 0
        batch, head, row, left, first, count, column, place = 0, 0, 0, 0, 0, 0, 0, 0
        for _ in tl.range(total, num_stages=STAGES):
            if step == steps:
                batch, left, head, row, first, count = scheduled_task(tasks, schedule, turn)
                column, place = tl.load(table_ptr + first), tl.load(table_ptr + first + 1)
                turn, step, steps = turn + 1, 0, tl.maximum(count * STEPS, 1)
            within, start = step % STEPS * TILE_K, left.to(tl.int64) * TILE_N
            a = load_box(sparse, (batch, place, 0, within), BLOCK, TILE_K, SPARSE_FORM)
            b = load_box(dense, (batch, head, column.to(tl.int64) * BLOCK + within, start), TILE_K, TILE_N, DENSE_FORM)
            step += 1
            entry_ptr = table_ptr + first + tl.minimum(step // STEPS, count) * 2
            column, place = tl.load(entry_ptr), tl.load(entry_ptr + 1)
            sums = accumulate(sums, a, b, SWAP, PRECISION)
            if step == steps:
                result, top = upright(tl.where(count > 0, sums, 0), SWAP), row.to(tl.int64) * BLOCK
                if SPLIT:
                    one, two = tl.split(result.reshape(BLOCK, 2, TILE_N // 2).permute(0, 2, 1))
                    store_box(out, (batch, head, top, start), one, OUT_FORM)
                    store_box(out, (batch, head, top, start + TILE_N // 2), two, OUT_FORM)
                else:
                    store_box(out, (batch, head, top, start), result, OUT_FORM)
                sums = no_sums(BLOCK, TILE_N, SWAP)


@triton.jit(do_not_specialize=["tasks_at", "task_step"])
def band_product(
    sparse_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tasks_at: tl.tensor,
    task_step: tl.tensor,
    schedule: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    strides: tl.tuple,
    BLOCK: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SWAP: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is a band by TILE_N columns, with zeros for absent blocks. One with a NaN is redone block by block."""
    await_earlier_kernels(ARCH)
    sparse, dense = (sparse_ptr, strides[0], None, None), (dense_ptr, strides[1], None, n)
    out = out_ptr, strides[2], m, n
    ROWS: tl.constexpr = TILE_M // BLOCK
    ENTRIES: tl.constexpr = TILE_K // BLOCK
    batch, left, head, band, first, count = scheduled_task((table_ptr + tasks_at, task_step), schedule, 0)
    top, left = band.to(tl.int64) * TILE_M, left.to(tl.int64) * TILE_N

    fetched = fetch_entries(table_ptr + first, count * (1 + ROWS))
    across = left + tl.arange(0, TILE_N)[None, :]
    within = (tl.arange(0, TILE_K) % BLOCK).to(tl.int64)[:, None]
    dense_ptrs = matrix_start(dense, batch, head) + (within * strides[1][2] + across * strides[1][3])
    sums = no_sums(TILE_M, TILE_N, SWAP)
    columns, places = read_entries(table_ptr + first, count, ROWS, ENTRIES)
    for ahead in tl.range(ENTRIES, count + ENTRIES, ENTRIES, num_stages=STAGES):
        each_place, each_column = spread(places, BLOCK, BLOCK), spread(tl.trans(columns), BLOCK, 1)
        a = tl.load(block_pointers(sparse, batch, each_place, 0, BLOCK), mask=each_place >= 0, other=0)
        b_ptrs = dense_ptrs + each_column.to(tl.int64) * BLOCK * strides[1][2]
        b = tl.load(b_ptrs, mask=(each_column >= 0) & (across < n), other=0)
        columns, places = read_entries(table_ptr + first + ahead * (1 + ROWS), count - ahead, ROWS, ENTRIES)
        sums = accumulate(sums, a, b, SWAP, PRECISION)
    keep(fetched)

    # An absent block's zeros change a sum only if they meet an infinity or a NaN, and then they make it NaN.
    if ROWS == 1 or not helpers.any(helpers.any(sums != sums, 1), 0):
        store_box(out, (batch, head, top, left), upright(sums, SWAP), POINTER)
    else:
        for row in range(ROWS):
            own = no_sums(BLOCK, TILE_N, False)
            for entry in tl.range(count, num_stages=1):
                entry_ptr = table_ptr + first + entry * (1 + ROWS)
                place = tl.load(entry_ptr + 1 + row)
                if place >= 0:
                    start = tl.load(entry_ptr).to(tl.int64) * BLOCK
                    block = load_box(sparse, (batch, place, 0, 0), BLOCK, BLOCK, POINTER)
                    terms = load_box(dense, (batch, head, start, left), BLOCK, TILE_N, POINTER)
                    own = accumulate(own, block, terms, False, PRECISION)
            store_box(out, (batch, head, top + row * BLOCK, left), own, POINTER)
