"""Device functions that load, multiply and store tiles.

An operand is a tuple of its source, its four strides, and its rows and columns. Its FORM says what the source is.
"""

import triton
import triton.language as tl

POINTER = tl.constexpr(0)
DESCRIPTOR = tl.constexpr(1)
DESCRIPTOR_OF_TRANSPOSE = tl.constexpr(2)


@triton.jit
def read_task(table_ptr: tl.tensor, tasks_at: tl.tensor, task: tl.tensor) -> tuple[tl.tensor, ...]:
    task_ptr = table_ptr + tasks_at + 4 * task
    return tl.load(task_ptr), tl.load(task_ptr + 1), tl.load(task_ptr + 2), tl.load(task_ptr + 3)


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
def matrix_start(dense: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return dense[0] + (batch.to(tl.int64) * dense[1][0] + head.to(tl.int64) * dense[1][1])


@triton.jit
def _box(operand: tl.tuple, corner: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    strides, top, left = operand[1], tl.cast(corner[2], tl.int64), tl.cast(corner[3], tl.int64)
    rows, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    start = matrix_start(operand, corner[0], corner[1]) + (top * strides[2] + left * strides[3])
    inside = tl.full((1, 1), True, tl.int1)
    if operand[2] is not None:
        inside &= rows < operand[2] - corner[2]
    if operand[3] is not None:
        inside &= columns < operand[3] - corner[3]
    return start + (rows.to(tl.int64) * strides[2] + columns.to(tl.int64) * strides[3]), inside


@triton.jit
def _coordinates(corner: tl.tuple, FORM: tl.constexpr) -> tuple[tl.tensor, ...]:
    top, left = tl.cast(corner[2], tl.int32), tl.cast(corner[3], tl.int32)
    if FORM == DESCRIPTOR_OF_TRANSPOSE:
        top, left = left, top
    return corner[0], corner[1], top, left


@triton.jit
def load_box(
    operand: tl.tuple, corner: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """`corner` is a batch, a head or a place, a row and a column. Beyond the edges are zeros."""
    if FORM == POINTER:
        pointers, inside = _box(operand, corner, HEIGHT, WIDTH)
        box = tl.load(pointers, mask=inside, other=0)
    elif FORM == DESCRIPTOR:
        box = operand[0].load(_coordinates(corner, FORM)).reshape(HEIGHT, WIDTH)
    else:
        box = tl.trans(operand[0].load(_coordinates(corner, FORM)).reshape(WIDTH, HEIGHT))
    return box


@triton.jit
def store_box(operand: tl.tuple, corner: tl.tuple, box: tl.tensor, FORM: tl.constexpr) -> None:
    if FORM == POINTER:
        pointers, inside = _box(operand, corner, box.shape[0], box.shape[1])
        tl.store(pointers, box.to(pointers.dtype.element_ty), mask=inside)
    else:
        box = box.to(operand[0].dtype)
        if FORM == DESCRIPTOR_OF_TRANSPOSE:
            box = tl.trans(box)
        operand[0].store(_coordinates(corner, FORM), box.reshape(1, 1, box.shape[0], box.shape[1]))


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
