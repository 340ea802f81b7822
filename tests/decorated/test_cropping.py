"""A recording of a small view of a large storage."""

import pytest
import torch
import triton
import triton.language as tl

from tests.decorated import toys
from tests.support.tuning import result_of
from tiletune.client import autotune
from tiletune.core.errors import TiletuneError
from tiletune.core.records import OWN_CRASH

pytestmark = pytest.mark.filterwarnings("ignore:tiletune has no winner")

ELEMENTS, FAR = 2**22, 2**21


@triton.jit
def shifted(x_ptr, out_ptr, n, shifts_ptr, start, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + tl.load(shifts_ptr) + offsets, offsets < n)
    tl.store(out_ptr + tl.load(shifts_ptr + 1) + offsets, 2 * x, offsets < n)


@pytest.fixture
def pool(device):
    return torch.rand(ELEMENTS, device=device)


def launch(x, out, shifts=(0, 0), start=0):
    kernel = autotune({"BLOCK": [64, 128]}, ["n"])(shifted)
    toys.launch(kernel, x, out, shifts_ptr=torch.tensor(shifts, device=x.device), start=start)


def bytes_in(task):
    return sum(path.stat().st_size for path in task.inputs[0].path.parent.iterdir())


def test_far_apart_views_are_saved_without_what_lies_between_and_tuned(record, tuner, pool):
    kernel = toys.variant("cropped", "wrong")
    (task,) = record(lambda: toys.launch(kernel, pool[3:103], pool[-100:])).tasks
    assert bytes_in(task) < pool.nbytes / 4
    assert result_of(tuner, task).statuses == {"ok": 2, "wrong": 1}


def test_a_number_that_points_beyond_the_view_keeps_the_storage(record, pool):
    (task,) = record(lambda: launch(pool[:100], torch.empty_like(pool[:100]), start=FAR)).tasks
    assert bytes_in(task) > pool.nbytes


def test_a_far_read_fails_its_shape_and_blames_no_config(record, tuner, store, pool):
    def program():
        launch(pool[:100], torch.empty_like(pool[:100]), shifts=(FAR, 0))

    with pytest.raises(TiletuneError, match="--whole-storages"):
        result_of(tuner, *record(program).tasks)
    assert not any(store.count_trials().values())
    assert result_of(tuner, *record(program, whole_storages=True).tasks).statuses == {"ok": 2}


def test_a_far_write_is_seen_by_the_recorder(record, pool):
    found = record(lambda: launch(pool[:100].clone(), pool[:100], shifts=(0, FAR)))
    assert found.tasks == [] and "--whole-storages" in found.missed[0].reason


def test_a_launch_whose_config_comes_from_the_cache_is_recorded_whole(record, pool):
    """No result of one of the kernel's candidates could confirm a crop."""
    kernel = autotune({"BLOCK": [64, 128]}, ["n"])(toys.double)
    kernel.cache[100, "torch.float32", "torch.float32"] = kernel.configs[1]
    (task,) = record(lambda: toys.launch(kernel, pool[:100])).tasks
    assert bytes_in(task) > pool.nbytes


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_crash_is_the_configs_own_only_on_whole_storages(record, tuner, store, pool, is_whole):
    kernel = autotune([{"BLOCK": [64]}, {"BLOCK": [128], "FAULT": ["illegal"]}], ["n"])(toys.double)
    (task,) = record(lambda: toys.launch(kernel, pool[:100]), whole_storages=is_whole).tasks
    trials = store.history(result_of(tuner, task).winner.problem).trials
    assert [each.check.endswith(OWN_CRASH) for each in trials if each.status == "crash"] == [is_whole]
