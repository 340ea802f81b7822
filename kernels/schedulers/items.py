"""The device's side of a schedule: from a program and its turn to a tile index, and from that to a work item.

A state is the constants PERSISTENT, BY_SEQUENCE, LONGEST_FIRST, TILE_M and TILE_N, then the disguised sizes, then
the running totals of the sequences' blocks, or None if all have as many.
"""

import triton
import triton.language as tl

from tiletune.kernels.helpers.bisection import bucketize_binary_search

_PERSISTENT, _BY_SEQUENCE, _LONGEST_FIRST, _TILE_M, _TILE_N, _SIZES, _TOTALS = map(tl.constexpr, range(7))


def disguised(size: int) -> int:
    """Triton compiles anew for an integer in a tuple that is 1 or a multiple of 16, whatever it is told."""
    return 2 * size + 3


@triton.jit
def _size(state: tl.tuple, POSITION: tl.constexpr) -> tl.tensor:
    return ((state[_SIZES][POSITION] - 3) >> 1).to(tl.int32)


@triton.jit
def _sizes(state: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Blocks, heads and batches. Sequences of several lengths count as one long one."""
    if state[_TOTALS] is None:
        blocks, batches = _size(state, 0), _size(state, 2)
    else:
        blocks, batches = tl.load(state[_TOTALS] + _size(state, 2)), tl.full((), 1, tl.int32)
    return blocks, _size(state, 1), batches


@triton.jit
def _seat(state: tl.tuple, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's place in a turn, and the number of programs. The grid may have any shape of the same size."""
    across, down = tl.num_programs(0), tl.num_programs(1)
    seat = tl.program_id(0) + across * (tl.program_id(1) + down * tl.program_id(2))
    programs = across * down * tl.num_programs(2)
    if state[_PERSISTENT] and state[_LONGEST_FIRST]:
        # Else the first program would get the longest tile of every turn.
        seat = tl.where(turn % 2 == 0, seat, programs - 1 - seat)
    return seat, programs


@triton.jit
def count_items(state: tl.tuple) -> tl.tensor:
    """How many work items this program has."""
    if state[_PERSISTENT]:
        blocks, heads, batches = _sizes(state)
        tiles, programs = blocks * heads * batches, _seat(state, 0)[1]
        count = tiles // programs + (_seat(state, tiles // programs)[0] < tiles % programs).to(tl.int32)
    elif state[_TOTALS] is not None:
        count = (_seat(state, 0)[0] < _sizes(state)[0] * _size(state, 1)).to(tl.int32)
    else:
        count = 1
    return count


@triton.jit
def _longest_first(tile: tl.tensor, blocks: tl.tensor, heads: tl.tensor, together: tl.tensor) -> tuple[tl.tensor, ...]:
    """A block and a head. `together` heads run side by side, from their last block to their first."""
    first = tile // (together * blocks) * together
    width, within = tl.minimum(together, heads - first), tile - first * blocks
    return blocks - 1 - within // width, first + within % width


@triton.jit
def _sequence_of(state: tl.tuple, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence that owns a block of the whole batch, its first block and its number of blocks."""
    batches = _size(state, 2)
    if state[_TOTALS] is None:
        blocks = _size(state, 0)
        batch = block // blocks
        first = batch * blocks
    else:
        totals_ptr, row = state[_TOTALS], tl.zeros_like(block)
        batch = bucketize_binary_search(
            block, totals_ptr + 1, batches, batches, 1, row, tl.int32, True, None, None, None
        )
        first = tl.load(totals_ptr + batch)
        blocks = tl.load(totals_ptr + batch + 1) - first
    return batch, first, blocks


@triton.jit
def _heads_that_fit(state: tl.tuple, blocks: tl.tensor) -> tl.tensor:
    key_tiles, room = blocks.to(tl.int64) * state[_TILE_M] // state[_TILE_N], _size(state, 3)
    together = tl.full(blocks.shape, 1, tl.int32)
    for power in tl.static_range(1, 5):
        together = tl.where(key_tiles << power <= room, 1 << power, together)
    return tl.minimum(together, _size(state, 1))


@triton.jit
def work_item(state: tl.tuple, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The block, head and batch of this program's item number `turn`, which is below `count_items`."""
    seat, programs = _seat(state, turn)
    tile = seat + turn * programs
    if state[_BY_SEQUENCE]:
        heads = _size(state, 1)
        batch, first, blocks = _sequence_of(state, tile // heads)
        tile -= first * heads
        if state[_LONGEST_FIRST]:
            block, head = _longest_first(tile, blocks, heads, _heads_that_fit(state, blocks))
        else:
            block, head = tile % blocks, tile // blocks
    else:
        blocks, heads, batches = _sizes(state)
        if state[_LONGEST_FIRST]:
            block, head = _longest_first(tile, blocks, heads * batches, _size(state, 3))
        else:
            block, head = tile % blocks, tile // blocks
        if state[_TOTALS] is None:
            head, batch = head % heads, head // heads
        else:
            batch, first, _ = _sequence_of(state, block)
            block -= first
    return block, head, batch


@triton.jit
def alternating_item(state: tl.tuple, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Like `work_item` under `persistent_lpt` with equal lengths, but every other set of heads runs shortest first.

    The tiles' lengths then make no jump from one set to the next, which would give some programs a quarter more work.
    """
    block, head, batch = work_item(state, turn)
    blocks, heads, batches = _sizes(state)
    later_sets = (heads * batches - 1) // _size(state, 3) - (batch * heads + head) // _size(state, 3)
    return tl.where(later_sets % 2 == 0, block, blocks - 1 - block), head, batch
