"""Device functions that read the tables and multiply tiles."""

import triton
import triton.language as tl

from tiletune.kernels.schedulers import work_item


@triton.jit
def scheduled_task(tasks: tl.tuple, schedule: tl.tuple, turn: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's batch and column, and its task. `tasks` points to that of block 0, and has the step to the next."""
    block, column, batch = work_item(schedule, turn)
    task_ptr = tasks[0] + block * tasks[1]
    return batch, column, tl.load(task_ptr), tl.load(task_ptr + 1), tl.load(task_ptr + 2), tl.load(task_ptr + 3)


@triton.jit
def read_entries(
    entry_ptr: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, ENTRIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Block columns [1, ENTRIES] and places [ROWS, ENTRIES]; -1 from `count` on."""
    numbers = tl.arange(0, ENTRIES)[None, :]
    entry_ptrs = entry_ptr + numbers * (1 + ROWS)
    columns = tl.load(entry_ptrs, mask=numbers < count, other=-1)
    return columns, tl.load(entry_ptrs + 1 + tl.arange(0, ROWS)[:, None], mask=numbers < count, other=-1)


@triton.jit
def fetch_entries(entry_ptr: tl.tensor, words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Brings a task's first 4 KiB into L1, where a loop would else wait for memory at each sector of 32 bytes."""
    starts = 8 * tl.arange(0, 128)
    return entry_ptr + starts, tl.load(entry_ptr + starts, mask=starts < words, other=0)


@triton.jit
def keep(fetched: tl.tuple) -> None:
    """Stores nothing, as no word is below -1. Without a use, the compiler would drop the load."""
    tl.store(fetched[0], fetched[1], mask=fetched[1] < -1)


@triton.jit
def spread(values: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats each value over HEIGHT rows and WIDTH columns."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    repeated = tl.broadcast_to(values[:, None, :, None], (ROWS, HEIGHT, COLUMNS, WIDTH))
    return tl.max_constancy(tl.reshape(repeated, (ROWS * HEIGHT, COLUMNS * WIDTH)), (HEIGHT, WIDTH))


@triton.jit
def block_pointers(
    sparse: tl.tuple, batch: tl.tensor, places: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """`places` has a block's place for each element of a tile. Its columns begin at `start` of their block."""
    source, strides = sparse[0], sparse[1]
    rows = (tl.arange(0, places.shape[0]) % BLOCK).to(tl.int64)[:, None]
    columns = (tl.arange(0, places.shape[1]) % BLOCK).to(tl.int64)[None, :]
    source += batch.to(tl.int64) * strides[0] + tl.cast(start, tl.int64) * strides[3]
    return source + (rows * strides[2] + columns * strides[3]) + places.to(tl.int64) * strides[1]


@triton.jit
def no_sums(HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SWAP: tl.constexpr) -> tl.tensor:
    """With SWAP a tile is summed transposed: Hopper's matrix instruction needs 64 rows, more than a small block has."""
    return tl.zeros((WIDTH, HEIGHT) if SWAP else (HEIGHT, WIDTH), tl.float32)


@triton.jit
def accumulate(
    sums: tl.tensor, left: tl.tensor, right: tl.tensor, SWAP: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    if SWAP:
        left, right = tl.trans(right), tl.trans(left)
    if PRECISION == "upcast":
        sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="ieee")
    else:
        sums = tl.dot(left, right, sums, input_precision=PRECISION)
    return sums


@triton.jit
def upright(sums: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.trans(sums) if SWAP else sums
