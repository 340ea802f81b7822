"""Device functions that load and store a box of a four-dimensional tensor, by pointers or with TMA.

An operand is a tuple of its source, its four strides, and its rows and columns. Its FORM says what the source is.
"""

import triton
import triton.language as tl

POINTER = tl.constexpr(0)
DESCRIPTOR = tl.constexpr(1)
DESCRIPTOR_OF_TRANSPOSE = tl.constexpr(2)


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
