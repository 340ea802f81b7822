"""A sparse matrix times a dense one on Hopper. One group of warps loads, and two sum strips of rows.

The strips of a task share each tile of the dense operand, and a group multiplies only the blocks that its strips have.
"""

import triton.language as tl

from tiletune.compat import gluon
from tiletune.compat.gluon import gl, hopper
from tiletune.kernels.schedulers.items import alternating_item, count_items
from tiletune.kernels.shared.warp_groups import (
    STRIP,
    await_full,
    corner_of,
    fill,
    make_ring,
    release,
    split_columns,
    store_tile,
    sums_layout,
    tile_layout,
)

_LOADERS = tl.constexpr(128)
_GROUPS = tl.constexpr(2)
_BUFFERS = tl.constexpr(4)


@gluon.jit
def _task(tasks: tl.tuple, schedule: tl.tuple, turn: tl.tensor) -> tl.tuple:
    """Its batch, column of tiles, head, the place of its strips' numbers, and its number of steps."""
    block, column, batch = alternating_item(schedule, turn)
    task_ptr = tasks[0] + tasks[1] + block * tasks[2]
    return batch, column, gl.load(task_ptr), tasks[0] + gl.load(task_ptr + 2), gl.load(task_ptr + 3)


@gluon.jit
def _load(sources: tl.tuple, memory: tl.tuple, tasks: tl.tuple, schedule: tl.tuple, FORM: tl.constexpr) -> None:
    """A step's pieces lie side by side in its stage, and are copied as many at a time as would fill a cell."""
    sparse_ptr, batch_step, dense_source = sources
    ring, pieces, scratch = memory[0], memory[1], memory[3]
    SIDE: tl.constexpr = pieces.shape[1]
    AT_ONCE: tl.constexpr = (STRIP // SIDE) * (STRIP // SIDE)
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 8], [256 // SIDE, SIDE // 8], [4, 1], [1, 0])
    cells = gluon.reinterpret(pieces, [pieces.shape[0] // AT_ONCE, AT_ONCE * SIDE, SIDE])
    rows = gl.arange(0, AT_ONCE * SIDE, gl.SliceLayout(1, LAYOUT))
    within = (rows % SIDE * FORM.block)[:, None] + gl.arange(0, SIDE, gl.SliceLayout(0, LAYOUT))[None, :]
    ahead = 4 * gl.arange(0, _LOADERS, gl.BlockedLayout([1], [32], [4], [0]))
    count = 0
    for turn in range(count_items(schedule)):
        batch, column, head, step_ptr, steps = _task(tasks, schedule, turn)
        pointers, step_ptr = sparse_ptr + batch.to(gl.int64) * batch_step * 8 + within, step_ptr + FORM.strips
        for _ in range(steps):
            # Only to bring the next steps' part of the table into L1. A load from L2 takes longer than a step.
            gluon.copy_async(scratch, step_ptr + ahead, None, ".ca")
            top, n_pieces = gl.load(step_ptr) * STRIP, gl.load(step_ptr + 1)
            step_ptr += 2 + FORM.strips
            corner = corner_of(batch, head, top, column * FORM.width, FORM.dense_flipped)
            stage = fill(ring, count, dense_source, corner)
            for first in range(0, n_pieces, AT_ONCE):
                numbers = first + rows // SIDE
                starts = _piece_starts(gl.load(step_ptr + numbers).to(gl.int64), FORM)
                cell = cells.index(stage * FORM.strips + first // AT_ONCE)
                gluon.copy_async(cell, pointers + starts[:, None], (numbers < n_pieces)[:, None], ".cg")
            hopper.async_copy.mbarrier_arrive(ring[1].index(stage), increment_count=False)
            count, step_ptr = count + 1, step_ptr + n_pieces


@gluon.jit
def _piece_starts(pieces: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.block > STRIP:
        down, across = corner_of(0, 0, pieces >> 1 & 1, pieces & 1, FORM.sparse_flipped)[2:]
        starts = ((pieces >> 2) * FORM.block + down * STRIP) * FORM.block + across * STRIP
    else:
        starts = pieces * (FORM.block * FORM.block)
    return starts


@gluon.jit
def _terms(dense: tl.tensor, SIDE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """The part of a stage's dense tile that meets each column of a cell."""
    terms: tl.tuple = ()
    if SIDE == STRIP:
        terms += (dense.permute((1, 0)) if FORM.dense_flipped else dense,)
    elif FORM.held:
        LAYOUT: tl.constexpr = gl.DotOperandLayout(0, sums_layout(SIDE), 2)
        parts = split_columns((dense if FORM.dense_flipped else dense.permute((1, 0))).load(LAYOUT), SIDE)
        for column in gl.static_range(STRIP // SIDE):
            terms += (gl.convert_layout(parts[column], LAYOUT),)
    else:
        for column in gl.static_range(STRIP // SIDE):
            terms += ((dense if FORM.dense_flipped else dense.permute((1, 0))).slice(column * SIDE, SIDE, 1),)
    return terms


@gluon.jit
def _add_piece(sums: tl.tensor, piece: tl.tensor, terms: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A small piece is the second operand, as only that may be narrow."""
    if FORM.block < STRIP:
        sums = hopper.warpgroup_mma(terms, piece if FORM.sparse_flipped else piece.permute((1, 0)), sums, is_async=True)
    else:
        sums = hopper.warpgroup_mma(piece.permute((1, 0)) if FORM.sparse_flipped else piece, terms, sums, is_async=True)
    return sums


@gluon.jit
def _add_cells(
    sums: tl.tuple, pieces: tl.tensor, slot: tl.tensor, words: tl.tuple, terms: tl.tuple, FORM: tl.constexpr
) -> tl.tuple:
    """Starts the products of a group's cells, whose pieces begin at `slot`."""
    ACROSS: tl.constexpr = len(terms)
    running: tl.tuple = ()
    for row in gl.static_range(len(sums)):
        own, present = hopper.warpgroup_mma_init(sums[row]), words[row // ACROSS] >> row % ACROSS * ACROSS
        # A branch takes about as long as a small block's product, so an empty row takes only one.
        if present & (1 << ACROSS) - 1:
            for column in gl.static_range(ACROSS):
                if present & 1 << column:
                    own, slot = _add_piece(own, pieces.index(slot), terms[column], FORM), slot + 1
        running += (own,)
    return running


@gluon.jit
def _read_words(step_ptr: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    words: tl.tuple = ()
    for number in gl.static_range(COUNT):
        words += (gl.load(step_ptr + 2 + FIRST + number),)
    return words


@gluon.jit
def _side_by_side(tiles: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    if COUNT == 1:
        tile = tiles[FIRST]
    else:
        both = gl.join(_side_by_side(tiles, FIRST, COUNT // 2), _side_by_side(tiles, FIRST + COUNT // 2, COUNT // 2))
        tile = both.permute(0, 2, 1).reshape(both.shape[0], 2 * both.shape[1])
    return tile


@gluon.jit
def _sum_strips(
    out_target: tl.tensor, memory: tl.tuple, tasks: tl.tuple, schedule: tl.tuple, FORM: tl.constexpr, OWN: tl.constexpr
) -> None:
    ring, pieces, buffers = memory[0], memory[1], memory[2]
    SIDE: tl.constexpr = pieces.shape[1]
    ACROSS: tl.constexpr = STRIP // SIDE
    SHAPE: tl.constexpr = (STRIP, FORM.width) if ACROSS == 1 else (FORM.width, SIDE)
    STRIPS: tl.constexpr = FORM.strips // _GROUPS
    # Buffers are used in turn, and the turns begin anew with each strip.
    BUFFERS: tl.constexpr = min(_BUFFERS // _GROUPS, FORM.width // STRIP)
    count = 0
    for turn in range(count_items(schedule)):
        batch, column, head, strips_ptr, steps = _task(tasks, schedule, turn)
        step_ptr = strips_ptr + FORM.strips
        sums = (gl.zeros(SHAPE, gl.float32, sums_layout(SHAPE[1])),) * (ACROSS * STRIPS)
        n_pieces, words = gl.load(step_ptr + 1), _read_words(step_ptr, OWN * STRIPS, STRIPS)
        for _ in range(steps):
            stage = await_full(ring, count)
            hopper.fence_async_shared()  # Ordinary copies wrote the pieces. It would wait for the loads below too.
            step_ptr += 2 + FORM.strips + n_pieces
            n_pieces, next_words = gl.load(step_ptr + 1), _read_words(step_ptr, OWN * STRIPS, STRIPS)
            slot = stage * (FORM.strips * ACROSS * ACROSS) + (words[0] >> 16)
            terms = _terms(ring[0].index(stage), SIDE, FORM)
            done = hopper.warpgroup_mma_wait(0, deps=_add_cells(sums, pieces, slot, words, terms, FORM))
            release(ring, stage)
            count, words, sums = count + 1, next_words, (done,) if len(sums) == 1 else done
        for strip in gl.static_range(STRIPS):
            top = gl.load(strips_ptr + OWN * STRIPS + strip) * STRIP
            result = _side_by_side(sums, strip * ACROSS, ACROSS).to(out_target.dtype)
            squares = split_columns(result if ACROSS == 1 else result.permute(1, 0), STRIP)
            for number in gl.static_range(len(squares)):
                square = squares[number].permute(1, 0) if FORM.out_flipped else squares[number]
                corner = corner_of(batch, head, top, column * FORM.width + number * STRIP, FORM.out_flipped)
                store_tile(out_target, corner, square, buffers.index(OWN * BUFFERS + number % BUFFERS), BUFFERS - 1)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["batch_step", "tasks_at", "task_step"])
def strip_product(
    sparse_ptr: tl.tensor,
    dense_source: tl.tensor,
    out_target: tl.tensor,
    batch_step: tl.tensor,
    table_ptr: tl.tensor,
    tasks_at: tl.tensor,
    task_step: tl.tensor,
    schedule: tl.tuple,
    FORM: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The sparse operand's blocks are contiguous, and its batches lie 8 × `batch_step` elements apart."""
    SIDE: tl.constexpr = min(FORM.block, STRIP)
    SLOTS: tl.constexpr = STAGES * FORM.strips * (STRIP // SIDE) * (STRIP // SIDE)
    memory = (
        make_ring(dense_source, STAGES, 1 + _LOADERS, _GROUPS),
        gl.allocate_shared_memory(out_target.dtype, [SLOTS, SIDE, SIDE], tile_layout(SIDE)),
        gl.allocate_shared_memory(out_target.dtype, [_BUFFERS, STRIP, STRIP], tile_layout(STRIP)),
        gl.allocate_shared_memory(gl.int32, [_LOADERS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    sources, tasks = (sparse_ptr, batch_step, dense_source), (table_ptr, tasks_at, task_step)
    gl.warp_specialize(
        [
            (_sum_strips, (out_target, memory, tasks, schedule, FORM, 0)),
            (_sum_strips, (out_target, memory, tasks, schedule, FORM, 1)),
            (_load, (sources, memory, tasks, schedule, FORM)),
        ],
        [4, 4],
        [224, 56],
    )
