"""The scans and the barrier. Only a GPU runs programs at once, and only the interpreter may see a wait fail."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.helper_launches import bits, launch
from tiletune.kernels import helpers

pytestmark = pytest.mark.oldest_triton


@pytest.fixture
def interpreter(device):
    if device.type != "cpu":
        pytest.skip("on a GPU the wait would take 30 s, and end the process's use of it")


@triton.jit
def compose(first, second):
    """Of maps x → a·x + b, with a in the upper half of the bits and b in the lower. The order matters."""
    HALF: tl.constexpr = first.dtype.primitive_bitwidth // 2
    LOWER: tl.constexpr = (1 << HALF) - 1
    a, b = ((first >> HALF) & LOWER).to(tl.int64), (first & LOWER).to(tl.int64)
    c, d = ((second >> HALF) & LOWER).to(tl.int64), (second & LOWER).to(tl.int64)
    return (((a * c) << HALF) | ((b * c + d) & LOWER)).to(first.dtype)


@triton.jit
def add(first, second):
    return first + second


@triton.jit
def dawdle(counter_ptr, number):
    """A delay that differs between programs, and is long for a few."""
    turns = tl.where(number % 97 == 3, 64, number % 3)
    while turns > 0:
        tl.atomic_add(counter_ptr, 1, sem="relaxed")
        turns -= 1


@triton.jit
def scanning(inputs, outputs, scratches, counters_ptr, UNEVEN: tl.constexpr):
    index = tl.atomic_add(counters_ptr, 1)
    for i in tl.static_range(len(inputs)):
        if UNEVEN:
            dawdle(counters_ptr + 1, index + i)
        value = tl.load(inputs[i] + index)
        if i == 0:
            prefix = helpers.exclusive_scan_decoupled_lookback(
                scratches[i], value, index, compose, tl.uint32, tl.uint64
            )
        elif i == 1:
            prefix = helpers.exclusive_scan_decoupled_lookback_64(scratches[i], value, index, compose)
        elif i == 2:
            prefix = helpers.exclusive_scan_decoupled_lookback(
                scratches[i], value, index, helpers.maximum, tl.uint16, tl.uint32
            )
        else:
            prefix = helpers.exclusive_scan_decoupled_lookback_64(scratches[i], value, index, add)
        # From every warp, as each must have been told.
        tl.store(outputs[i] + 128 * index + tl.arange(0, 128), prefix)


def composed(maps):
    half = 4 * maps.element_size()
    lower, sign = (1 << half) - 1, 1 << (2 * half - 1)

    def then(first, second):
        word = ((first >> half) * (second >> half) & lower) << half | (first * (second >> half) + second) & lower
        return (word ^ sign) - sign

    return torch.tensor(list(itertools.accumulate(maps.tolist(), then)), dtype=maps.dtype)


class Scans:
    def __init__(self, blocks):
        # Odd factors, so that no product becomes 0 and forgets the maps before it.
        narrow = torch.randint(-(2**31), 2**31, (blocks,)).int() | 1 << 16
        wide = torch.randint(-(2**63), 2**63 - 1, (blocks,)) | 1 << 32
        halves, doubles = (torch.randn(blocks) - 2).half(), torch.randint(-(2**30), 2**30, (blocks,)).double()
        self.inputs = [narrow, wide, halves, doubles]
        totals = [composed(narrow), composed(wide), halves.cummax(0).values, doubles.cumsum(0)]
        self.prefixes = [torch.cat([total.new_zeros(1), total[:-1]]) for total in totals]
        self.outputs = [torch.ones(blocks, 128, dtype=x.dtype) for x in self.inputs]
        self.scratches = [
            torch.zeros(blocks, words, dtype=dtype)
            for words, dtype in [(1, torch.int64), (3, torch.int64), (1, torch.int32), (3, torch.int64)]
        ]

    def run(self, device, blocks):
        counters = torch.tensor([blocks.start, 0]).int()
        arguments = self.inputs, self.outputs, self.scratches, counters, device.type != "cpu"
        launch(scanning, device, *arguments, programs=len(blocks))
        for found, expected in zip(self.outputs, self.prefixes, strict=True):
            assert (found[blocks.start : blocks.stop] == expected[blocks.start : blocks.stop, None]).all()


def test_a_block_gets_the_prefix_of_those_before_it(device):
    Scans(4).run(device, range(4))


def test_a_scan_walks_back_over_blocks_that_know_only_their_own_value(device):
    scans = Scans(5)
    scans.run(device, range(2))
    for x, scratch in zip(scans.inputs, scans.scratches, strict=True):
        # In either layout, the state is followed by the block's own value.
        fields = scratch.view(bits(x).dtype)
        fields[2:4, 0], fields[2:4, 1] = 1, bits(x)[2:4]
    scans.run(device, range(4, 5))


def test_a_scan_gives_up_on_a_block_that_never_comes(device, interpreter):
    with pytest.raises(triton.InterpreterError, match="scan gave up"):
        Scans(2).run(device, range(1, 2))


@pytest.mark.gpu
def test_scans_over_far_more_programs_than_run_at_once(device):
    blocks = 64 * torch.cuda.get_device_properties(device).multi_processor_count + 1
    for _ in range(8):
        Scans(blocks).run(device, range(blocks))


@triton.jit(do_not_specialize=["first_round", "rounds"])
def meeting(boards_ptr, sems_ptr, errors_ptr, counter_ptr, first_round, rounds):
    """In each round, a program writes its row of its group's board and reads another's."""
    me, members, group = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    # Read in reverse, so by another warp than the one that wrote.
    places, board_ptr = tl.arange(0, 512), boards_ptr + 512 * members * group
    errors = tl.zeros((512,), tl.int32)
    turn = first_round
    while turn < first_round + rounds:
        dawdle(counter_ptr, me + turn)
        tl.store(board_ptr + 512 * me + places, (turn * members + me) * 512 + places)
        helpers.x_grid_barrier(sems_ptr + group)
        other = (me + turn // 2) % members
        seen = tl.load(board_ptr + 512 * other + 511 - places)
        errors += (seen != (turn * members + other) * 512 + 511 - places).to(tl.int32)
        helpers.x_grid_barrier(sems_ptr + group)
        turn += 1
    helpers.x_grid_barrier(sems_ptr + group)
    tl.atomic_add(errors_ptr, tl.sum(errors))


def meet(device, members, rounds, launches):
    """Two groups, whose semaphores start with the two values allowed. An odd number of barriers swaps them."""
    phases = [0, -(2**31)]
    boards, sems = torch.zeros(2, members, 512, device=device).int(), torch.tensor(phases, device=device).int()
    errors, counter = torch.zeros(1, device=device).int(), torch.zeros(1, device=device).int()
    for number in range(launches):
        meeting[members, 2](boards, sems, errors, counter, 4 + number * rounds, rounds)
        phases.reverse()
        assert (errors.item(), sems.tolist()) == (0, phases)


def test_a_barrier_leaves_its_semaphore_ready_for_the_next_launch(device):
    meet(device, members=1, rounds=1, launches=2)


def test_a_barrier_gives_up_on_programs_that_do_not_run_at_once(device, interpreter):
    with pytest.raises(triton.InterpreterError, match="x_grid_barrier gave up"):
        meet(device, members=2, rounds=1, launches=1)


@triton.jit
def arriving(sem_ptr, me):
    if tl.program_id(0) == me:
        helpers.x_grid_barrier(sem_ptr)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_only_the_last_arrival_opens_a_barrier(interpreter, order):
    sem = torch.zeros(1).to(torch.uint32)
    for me in order[:-1]:
        with pytest.raises(triton.InterpreterError, match="gave up"):
            arriving[(3,)](sem, me)
    arriving[(3,)](sem, order[-1])
    assert sem.item() == 2**31


@pytest.mark.gpu
def test_after_a_barrier_each_program_sees_what_the_others_wrote(device):
    for members in (2, 3, torch.cuda.get_device_properties(device).multi_processor_count // 2):
        meet(device, members, rounds=500, launches=3)
