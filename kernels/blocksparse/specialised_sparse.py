"""The listed blocks of a dense product on Hopper, for blocks of 64 and 128. One warp loads, and two groups multiply.

A task is a few blocks of one row. A stage holds *squares* of 64 by 64: those of the task's columns, and those of its
rows. With blocks of 128 each group takes half of the rows, and with blocks of 64 half of the columns.
"""

import triton.language as tl

from tiletune.compat import gluon
from tiletune.compat.gluon import gl, hopper
from tiletune.kernels.schedulers.items import alternating_item, count_items
from tiletune.kernels.shared.warp_groups import (
    STRIP,
    await_free,
    await_full,
    corner_of,
    load_into,
    release,
    ring_around,
    round_pairs,
    split_columns,
    store_tile,
    sums_layout,
    tile_layout,
)

_GROUPS = tl.constexpr(2)


@gluon.jit
def _task(tasks: tl.tuple, schedule: tl.tuple, turn: tl.tensor) -> tl.tuple:
    """Its batch, head, row of blocks, first entry and number of blocks."""
    block, _, batch = alternating_item(schedule, turn)
    task_ptr = tasks[0] + tasks[1] + block * tasks[2]
    return batch, gl.load(task_ptr), gl.load(task_ptr + 1), tasks[0] + gl.load(task_ptr + 2), gl.load(task_ptr + 3)


@gluon.jit
def _load(
    sources: tl.tuple, memory: tl.tuple, tasks: tl.tuple, schedule: tl.tuple, k: tl.tensor, FORM: tl.constexpr
) -> None:
    """The squares of absent blocks keep what they held, which reaches only sums that are not stored."""
    ring, left_tiles = memory[0], memory[1]
    SIDE: tl.constexpr = FORM.block // STRIP
    SQUARES: tl.constexpr = FORM.width // STRIP
    count = 0
    for turn in range(count_items(schedule)):
        batch, head, row, entry_ptr, blocks = _task(tasks, schedule, turn)
        columns: tl.tuple = ()
        for number in gl.static_range(SQUARES // SIDE):
            columns += (gl.load(entry_ptr + 2 * gl.minimum(number, blocks - 1)) * FORM.block,)
        for start in range(0, k, STRIP):
            stage = await_free(ring, count)
            for part in gl.static_range(SIDE):
                corner = corner_of(batch, head, row * FORM.block + part * STRIP, start, FORM.left_flipped)
                load_into(ring, stage, left_tiles.index(stage * SIDE + part), sources[0], corner)
            for square in gl.static_range(SQUARES):
                if square // SIDE < blocks:
                    left = columns[square // SIDE] + square % SIDE * STRIP
                    corner = corner_of(batch, head, start, left, FORM.right_flipped)
                    load_into(ring, stage, ring[0].index(stage * SQUARES + square), sources[1], corner)
                else:
                    hopper.mbarrier.arrive(ring[1].index(stage))
            count += 1


@gluon.jit
def _sum_squares(
    out_target: tl.tensor,
    memory: tl.tuple,
    task: tl.tuple,
    first: tl.tensor,
    steps: tl.tensor,
    stores: tl.tensor,
    FORM: tl.constexpr,
    OWN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A group's part of the task's first WIDTH columns, from the ring's count `first` on. It counts its stores."""
    ring, left_tiles, buffers = memory
    batch, entry_ptr, blocks = task
    SIDE: tl.constexpr = FORM.block // STRIP
    OWN_WIDTH: tl.constexpr = WIDTH * SIDE // _GROUPS
    SQUARES: tl.constexpr = OWN_WIDTH // STRIP
    right_tiles = gluon.joined(ring[0], SQUARES, not FORM.right_flipped)
    places: tl.tuple = ()
    for number in gl.static_range(SQUARES // SIDE):
        places += (gl.load(entry_ptr + 1 + 2 * gl.minimum(OWN // SIDE * SQUARES + number, blocks - 1)),)
    sums = gl.zeros((STRIP, OWN_WIDTH), gl.float32, sums_layout(OWN_WIDTH))
    for step in range(steps):
        stage = await_full(ring, first + step)
        left = left_tiles.index(stage * SIDE + OWN % SIDE)
        right = right_tiles.index(stage * (FORM.width // OWN_WIDTH) + OWN // SIDE)
        left = left.permute((1, 0)) if FORM.left_flipped else left
        right = right.permute((1, 0)) if FORM.right_flipped else right
        sums = hopper.warpgroup_mma_wait(0, deps=[hopper.warpgroup_mma(left, right, sums, is_async=True)])
        release(ring, stage)
    squares = split_columns(round_pairs(sums, out_target), STRIP)
    for square in gl.static_range(SQUARES):
        if OWN // SIDE * SQUARES + square // SIDE < blocks:
            corner = batch, places[square // SIDE], OWN % SIDE * STRIP, square % SIDE * STRIP
            buffer = buffers.index(OWN * FORM.buffers + stores % FORM.buffers)
            store_tile(out_target, corner, squares[square], buffer, FORM.buffers - 1)
            stores += 1
    return stores


@gluon.jit
def _multiply(
    out_target: tl.tensor,
    memory: tl.tuple,
    tasks: tl.tuple,
    schedule: tl.tuple,
    k: tl.tensor,
    FORM: tl.constexpr,
    OWN: tl.constexpr,
) -> None:
    # Given a path around a task's loop, ptxas would run the matrix instructions one at a time.
    steps, stores = gl.maximum((k + STRIP - 1) // STRIP, 1), 0
    for turn in range(count_items(schedule)):
        batch, _, _, entry_ptr, blocks = _task(tasks, schedule, turn)
        task = batch, entry_ptr, blocks
        if FORM.width > 2 * STRIP and 2 * blocks * FORM.block <= FORM.width:
            stores = _sum_squares(out_target, memory, task, turn * steps, steps, stores, FORM, OWN, FORM.width // 2)
        else:
            stores = _sum_squares(out_target, memory, task, turn * steps, steps, stores, FORM, OWN, FORM.width)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["tasks_at", "task_step", "k"])
def square_product(
    left_source: tl.tensor,
    right_source: tl.tensor,
    out_target: tl.tensor,
    table_ptr: tl.tensor,
    tasks_at: tl.tensor,
    task_step: tl.tensor,
    schedule: tl.tuple,
    k: tl.tensor,
    FORM: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out_target.dtype
    right_tiles = gl.allocate_shared_memory(DTYPE, [STAGES * FORM.width // STRIP, STRIP, STRIP], tile_layout(STRIP))
    memory = (
        ring_around(right_tiles, STAGES, (FORM.block + FORM.width) // STRIP, _GROUPS),
        gl.allocate_shared_memory(DTYPE, [STAGES * FORM.block // STRIP, STRIP, STRIP], tile_layout(STRIP)),
        gl.allocate_shared_memory(DTYPE, [_GROUPS * FORM.buffers, STRIP, STRIP], tile_layout(STRIP)),
    )
    tasks = table_ptr, tasks_at, task_step
    gl.warp_specialize(
        [
            (_multiply, (out_target, memory, tasks, schedule, k, FORM, 0)),
            (_multiply, (out_target, memory, tasks, schedule, k, FORM, 1)),
            (_load, ((left_source, right_source), memory, tasks, schedule, k, FORM)),
        ],
        [4, 1],
        [232, 40],
    )
