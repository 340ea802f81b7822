"""The block-sparse kernels. Neither reads a value that the layout excludes.

With SWAP a tile is computed transposed, which puts its wide side on the rows of the matrix instruction: Hopper's needs
64 of them, more than a small block has.
"""

import triton
import triton.language as tl


@triton.jit
def _accumulate(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, SWAP: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    if SWAP:
        left, right = tl.trans(right), tl.trans(left)
    if PRECISION == "upcast":
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def _read_task(tasks_ptr: tl.tensor, task: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    task_ptr = tasks_ptr + 4 * task.to(tl.int64)
    head, row = tl.load(task_ptr).to(tl.int64), tl.load(task_ptr + 1).to(tl.int64)
    return head, row, tl.load(task_ptr + 2).to(tl.int64), tl.load(task_ptr + 3)


@triton.jit(do_not_specialize=["n_tasks"])
def sparse_times_dense(
    sparse_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    n_tasks: tl.tensor,
    n: tl.tensor,
    sparse_strides: tl.tuple,
    dense_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    GROUP: tl.constexpr,
    SWAP: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program computes one block row by TILE_N columns. GROUP column tiles of a row run side by side."""
    n_tiles = tl.cdiv(n, TILE_N)
    batch = (tl.program_id(0) // (n_tasks * n_tiles)).to(tl.int64)
    program = tl.program_id(0) % (n_tasks * n_tiles)
    first_tile = program // n_tasks // GROUP * GROUP
    width = tl.minimum(GROUP, n_tiles - first_tile)
    program -= first_tile * n_tasks
    head, row, first, count = _read_task(tasks_ptr, program // width)

    rows = tl.arange(0, BLOCK).to(tl.int64)[:, None]
    inner = tl.arange(0, TILE_K).to(tl.int64)
    columns = (first_tile + program % width).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)[None, :]
    inside = columns < n if RAGGED else None
    sparse_ptrs = sparse_ptr + batch * sparse_strides[0] + rows * sparse_strides[2] + inner[None, :] * sparse_strides[3]
    dense_ptr += batch * dense_strides[0] + head * dense_strides[1]
    dense_ptrs = dense_ptr + inner[:, None] * dense_strides[2] + columns * dense_strides[3]

    STEPS: tl.constexpr = BLOCK // TILE_K
    total = tl.zeros((TILE_N, BLOCK) if SWAP else (BLOCK, TILE_N), tl.float32)
    for step in range(count * STEPS):
        entry_ptr = entries_ptr + 2 * (first + step // STEPS)
        column, place = tl.load(entry_ptr).to(tl.int64), tl.load(entry_ptr + 1).to(tl.int64)
        within = tl.cast(step % STEPS, tl.int64) * TILE_K
        left = tl.load(sparse_ptrs + (place * sparse_strides[1] + within * sparse_strides[3]))
        right = tl.load(dense_ptrs + (column * BLOCK + within) * dense_strides[2], mask=inside)
        total = _accumulate(total, left, right, SWAP, PRECISION)

    result = total.to(out_ptr.dtype.element_ty)
    out_ptr += batch * out_strides[0] + head * out_strides[1]
    out_ptrs = out_ptr + (row * BLOCK + rows) * out_strides[2] + columns * out_strides[3]
    tl.store(out_ptrs, tl.trans(result) if SWAP else result, mask=inside)


@triton.jit(do_not_specialize=["n_tasks"])
def sampled_product(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    n_tasks: tl.tensor,
    k: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SWAP: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program computes up to TILE_N / BLOCK blocks of one row, which share their tile of A."""
    batch = (tl.program_id(0) // n_tasks).to(tl.int64)
    head, row, first, count = _read_task(tasks_ptr, tl.program_id(0) % n_tasks)

    rows = tl.arange(0, BLOCK).to(tl.int64)[:, None]
    inner = tl.arange(0, TILE_K).to(tl.int64)
    members, within = tl.arange(0, TILE_N) // BLOCK, tl.arange(0, TILE_N) % BLOCK
    # A short group repeats its last block, which spares the loop a mask.
    block_columns = tl.load(entries_ptr + 2 * (first + tl.minimum(members, count - 1))).to(tl.int64)
    columns = tl.max_contiguous(tl.multiple_of(block_columns * BLOCK + within, BLOCK), BLOCK)
    a_ptr += batch * a_strides[0] + head * a_strides[1]
    b_ptr += batch * b_strides[0] + head * b_strides[1]
    a_ptrs = a_ptr + (row * BLOCK + rows) * a_strides[2] + inner[None, :] * a_strides[3]
    b_ptrs = b_ptr + inner[:, None] * b_strides[2] + columns[None, :] * b_strides[3]

    total = tl.zeros((TILE_N, BLOCK) if SWAP else (BLOCK, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        if RAGGED:
            left = tl.load(a_ptrs, mask=inner[None, :] < k - start, other=0)
            right = tl.load(b_ptrs, mask=inner[:, None] < k - start, other=0)
        else:
            left, right = tl.load(a_ptrs), tl.load(b_ptrs)
        total = _accumulate(total, left, right, SWAP, PRECISION)
        a_ptrs += tl.cast(a_strides[3], tl.int64) * TILE_K
        b_ptrs += tl.cast(b_strides[2], tl.int64) * TILE_K

    result = total.to(out_ptr.dtype.element_ty)
    targets = (first + members) * out_strides[1] + within.to(tl.int64) * out_strides[3]
    out_ptrs = out_ptr + batch * out_strides[0] + rows * out_strides[2] + targets[None, :]
    tl.store(out_ptrs, tl.trans(result) if SWAP else result, mask=(members < count)[None, :])
