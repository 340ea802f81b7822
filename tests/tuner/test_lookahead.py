"""The pipeline across shapes: a real tuner, database and pool, with a scripted GPU and scripted compilers."""

import contextlib
import dataclasses
import threading
from unittest import mock

import pytest

from tests.support import toy_kernels as toys
from tests.support.records import H200, RUN
from tiletune.cli.time_limit import TimeLimit
from tiletune.cli.tune_report import Report
from tiletune.cli.tuning import tune_all
from tiletune.client import registry
from tiletune.compat.dry_runs import Launches, Request, Target
from tiletune.core import snapshots
from tiletune.core.errors import BadInput, CodeChanged
from tiletune.core.jobs import JobRequest
from tiletune.core.records import Status, Trial
from tiletune.core.tasks import SearchOptions, TaskFailure
from tiletune.tuner import lookahead
from tiletune.tuner.compile.compiler import CompileResult
from tiletune.tuner.compile.pool import CompilePool, Urgency
from tiletune.tuner.measure.machine import Machine
from tiletune.tuner.shapes import task_for
from tiletune.tuner.tuner import Tuner
from tiletune.tuner.worker import Worker

BLOCKS = [2**power for power in range(4, 24)]
WIDE = toys.variant("ahead", space=[{"BLOCK": BLOCKS}])
OTHER = toys.variant("also_ahead", space=[{"BLOCK": BLOCKS[:3]}])


def request_for(name):
    return Request("", "facts", b"", (), name, ("", ""), Target("cuda", 90, 32))


class Scripted:
    """Stands in for the measuring process. Each kernel, size and block has a binary of its own."""

    pid = 1

    def __init__(self):
        self.asked, self.timed, self.broken, self.is_shared = [], [], (), False
        self.when_timing, self.failure = lambda: None, BadInput("its inputs cannot be made")

    def start(self): ...

    discard = close = start

    def call(self, method, *arguments, seconds):
        return getattr(self, method)(*arguments)

    def describe(self):
        return Machine(H200, RUN, 2**34, 1, WIDE.build.triton)

    def load(self, inputs, method):
        if inputs.shape["n"] in self.broken:
            raise self.failure
        self._inputs, self._has_reference = inputs, False

    def compute_reference(self):
        self._has_reference = True

    def plan(self, config):
        size = 0 if self.is_shared else self._inputs.shape["n"]
        return Launches([request_for(f"{self._inputs.kernel} {size} {config['BLOCK']}")])

    def check(self, config):
        assert self._has_reference
        return Trial(config, Status.OK)

    def measure(self, config):
        self.when_timing()
        self.timed.append((self._inputs.shape["n"], config["BLOCK"], {*self.asked}))
        return dataclasses.replace(self.check(config), samples_us=(self._time(config),))

    def enter(self, config, each_us):
        return self.check(config)

    def sample(self, config, *_):
        return self._time(config), None

    def _time(self, config):
        return 1 + 100 / config["BLOCK"].bit_length()


@pytest.fixture
def gpu():
    return Scripted()


@pytest.fixture
def pool(gpu):
    with contextlib.closing(CompilePool([], 60, size=4)) as pool:
        submit = pool.submit
        pool.warm_up = lambda: None
        pool.submit = lambda request, *rest: gpu.asked.append(request.key) or submit(request, *rest)
        pool._compile = lambda job, slot: CompileResult(Status.OK)
        yield pool


@pytest.fixture
def new_tuner(gpu, pool, monkeypatch):
    monkeypatch.setattr("tiletune.tuner.tuner.ChildProcess", lambda *_: gpu)
    with mock.patch.dict(registry.kernels, {each.name: each for each in (WIDE, OTHER)}):
        yield lambda backend: Tuner(backend, pool, [], 0, 60)


def tasks(*sizes, kernel=WIDE, **options):
    return [task_for(kernel, {"n": n}, SearchOptions(**options)) for n in sizes]


def test_the_next_shapes_and_kernels_are_queued_before_the_first_is_timed(new_tuner, store, gpu):
    tune_all(new_tuner(store), [*tasks(1024, 4096), *tasks(64, kernel=OTHER)], report := Report(), TimeLimit(600))
    _, _, queued = gpu.timed[0]
    assert queued >= {f"ahead 4096 {block}" for block in BLOCKS} | {f"also_ahead 64 {block}" for block in BLOCKS[:3]}
    assert [size for size, _, _ in gpu.timed] == [1024] * 20 + [4096] * 20 + [64] * 3
    assert [each.winner.config["BLOCK"] for each in report.results] == [BLOCKS[-1], BLOCKS[-1], BLOCKS[2]]


def test_a_later_shape_that_is_tuned_needs_no_binary(new_tuner, store, gpu):
    list((tuner := new_tuner(store)).run(tasks(1024)))
    gpu.asked.clear()
    list(tuner.run(tasks(64), later=tasks(1024)))
    assert gpu.asked and not any(" 1024 " in name for name in gpu.asked)


def test_a_later_shape_that_cannot_be_set_up_fails_alone(new_tuner, store, gpu):
    gpu.broken = [4096]
    results = list(new_tuner(store).run(tasks(1024, 4096, 64)))
    assert [isinstance(each, TaskFailure) for each in results] == [False, True, False]


def test_changed_code_of_a_later_kernel_fails_only_its_own_task(new_tuner, store, gpu):
    gpu.broken, gpu.failure = [64], CodeChanged("start it again")
    first, later = new_tuner(store).run([*tasks(1024), *tasks(64, kernel=OTHER)])
    assert not isinstance(first, TaskFailure) and later.error is gpu.failure


def test_the_leaders_are_compiled_for_their_recheck_during_the_search(new_tuner, store, gpu, pool):
    release = threading.Event()
    pool._compile = lambda job, slot: release.wait(30) and CompileResult(Status.OK)
    load, gpu.compute_reference = gpu.compute_reference, lambda: (release.set(), load())
    list(new_tuner(store).run(tasks(1024)))
    _, _, queued = gpu.timed[-1]
    odd = {int(name.split()[2]) for name in queued if " 1023 " in name}
    assert {toys.SLOW, BLOCKS[-1]} <= odd and len(odd) < len(BLOCKS) / 2


def test_a_long_backlog_ends_the_look_and_what_is_no_longer_coming_is_dropped(new_tuner, store, gpu, pool):
    release = threading.Event()
    pool._compile = lambda job, slot: release.wait(30) and CompileResult(Status.OK)
    tuner = new_tuner(store)
    with mock.patch("tiletune.tuner.tuner.tune", side_effect=BadInput("not now")):
        next(tuner.run(tasks(*(2**power for power in range(6, 16)))))
    assert len({name.split()[1] for name in gpu.asked}) == 1 + lookahead.FEWEST_LATER_TASKS
    assert pool.backlog > pool.size
    tuner.rest()
    assert pool.backlog <= pool.size
    release.set()


def test_what_is_awaited_compiles_first(pool):
    began, release, order = threading.Semaphore(0), threading.Semaphore(0), []

    def compile_when_released(job, slot):
        order.append(job.request.key)
        began.release()
        release.acquire(timeout=30)
        return CompileResult(Status.OK)

    pool._compile = compile_when_released
    for number in range(pool.size):
        pool.submit(request_for(f"busy {number}"))
        assert began.acquire(timeout=30)
    for name in ("late", "promoted", "dropped"):
        last = pool.submit(request_for(name), None, Urgency.FORESEEN)
    pool.withdraw(last, Urgency.FORESEEN)
    pool.submit(request_for("leader"), None, Urgency.FOR_FINALS)
    pool.submit(request_for("promoted"))
    pool.withdraw(pool.submit(request_for("late")))
    for _ in range(3):
        release.release()
        assert began.acquire(timeout=30)
    release.release(pool.size)
    assert order[pool.size :] == ["promoted", "leader", "late"] and last.future.cancelled()


def test_a_shape_starts_from_the_leaders_of_one_too_unlike_to_be_a_neighbour(new_tuner, store, gpu):
    gpu.is_shared, tuner = True, new_tuner(store)
    list(tuner.run([*tasks(64), *tasks(2**20, budget=5)]))
    assert {block for size, block, _ in gpu.timed if size == 2**20} == {toys.SLOW, *BLOCKS[-4:]}


def test_finals_that_were_timed_back_to_back_are_held_again_without_a_new_search(new_tuner, store, gpu):
    tuner = new_tuner(store)
    with mock.patch("tiletune.tuner.measure.runner.BETWEEN", "graph"):
        (old,) = tuner.run(tasks(1024))
    gpu.timed.clear()
    new, again = tuner.run(tasks(1024, 1024))
    assert (old.winner.timed_between, new.winner.timed_between, gpu.timed, again.measured) == (False, True, [], 0)
    assert [each.timed_between for each in snapshots.decode(snapshots.encode(store.snapshot(H200))).winners] == [True]


def test_a_worker_compiles_for_queued_shapes_without_leasing_them(new_tuner, store, gpu):
    worker, held = Worker(store, new_tuner, threading.Event(), 60), set()
    worker.enrol({each.name: each for each in (WIDE, OTHER)}, waits=False)
    jobs = [store.submit(JobRequest(each.name, H200.name, [{"n": 1024}, {"n": 64}])) for each in (WIDE, OTHER)]
    gpu.when_timing = lambda: held.add(store.queue.depth().running_shapes)
    worker.run(until_idle=True, share=lambda device: None)
    assert {"ahead 64 16", "also_ahead 1024 16"} <= gpu.timed[0][2]
    assert held == {1} and [store.job(job.id).state for job in jobs] == ["done", "done"]
