"""The kernel for the listed blocks of a dense product."""

import triton
import triton.language as tl

from tiletune.kernels.blocksparse.tiles import (
    accumulate,
    block_pointers,
    no_sums,
    read_entries,
    scheduled_task,
    spread,
    upright,
)
from tiletune.kernels.schedulers import count_items
from tiletune.kernels.shared.hardware import await_earlier_kernels
from tiletune.kernels.shared.tile_io import POINTER, load_box, matrix_start


@triton.jit
def _sample(
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    task: tl.tuple,
    BLOCK: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SWAP: tl.constexpr,
    PRECISION: tl.constexpr,
    A_FORM: tl.constexpr,
    B_FORM: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    corner, entry_ptr, count = task
    batch, head, top = corner
    k = a[3]
    columns = read_entries(entry_ptr, count, TILE_M // BLOCK, TILE_N // BLOCK)[0]
    if TILE_N > BLOCK:
        columns = spread(columns, 1, BLOCK)
        inner = tl.arange(0, TILE_K)[:, None]
        across = columns.to(tl.int64) * BLOCK + (tl.arange(0, TILE_N) % BLOCK)[None, :]
        b_ptrs = matrix_start(b, batch, head) + (inner.to(tl.int64) * b[1][2] + across * b[1][3])
    else:
        left = tl.load(entry_ptr).to(tl.int64) * BLOCK
    sums = no_sums(TILE_M, TILE_N, SWAP)
    for start in tl.range(0, k, TILE_K, num_stages=STAGES):
        rows = load_box(a, (batch, head, top, start), TILE_M, TILE_K, A_FORM)
        if TILE_N > BLOCK:
            inside = (inner < k - start) & (columns >= 0)
            terms = tl.load(b_ptrs + tl.cast(start, tl.int64) * b[1][2], mask=inside, other=0)
        else:
            terms = load_box(b, (batch, head, start, left), TILE_K, TILE_N, B_FORM)
        sums = accumulate(sums, rows, terms, SWAP, PRECISION)
    places = spread(read_entries(entry_ptr, count, TILE_M // BLOCK, TILE_N // BLOCK)[1], BLOCK, BLOCK)
    result = upright(sums.to(out[0].dtype.element_ty), SWAP)
    tl.store(block_pointers(out, batch, places, 0, BLOCK), result, mask=places >= 0)


@triton.jit(do_not_specialize=["tasks_at", "task_step"])
def sampled_product(
    a_source: tl.tensor,
    b_source: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tasks_at: tl.tensor,
    task_step: tl.tensor,
    schedule: tl.tuple,
    m: tl.tensor,
    k: tl.tensor,
    strides: tl.tuple,
    BLOCK: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SWAP: tl.constexpr,
    PRECISION: tl.constexpr,
    A_FORM: tl.constexpr,
    B_FORM: tl.constexpr,
    HALVE: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is a band by some of its entries, wherever their columns lie. With HALVE, a short task takes half."""
    await_earlier_kernels(ARCH)
    a, b, out = (a_source, strides[0], m, k), (b_source, strides[1], k, None), (out_ptr, strides[2])
    for turn in tl.range(count_items(schedule), num_stages=1):
        batch, _, head, band, first, count = scheduled_task((table_ptr + tasks_at, task_step), schedule, turn)
        task = (batch, head, band.to(tl.int64) * TILE_M), table_ptr + first, count
        if HALVE and count <= TILE_N // BLOCK // 2:
            _sample(a, b, out, task, BLOCK, TILE_M, TILE_N // 2, TILE_K, SWAP, PRECISION, A_FORM, POINTER, STAGES)
        else:
            _sample(a, b, out, task, BLOCK, TILE_M, TILE_N, TILE_K, SWAP, PRECISION, A_FORM, B_FORM, STAGES)
