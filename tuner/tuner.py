"""A tuner for one GPU. It owns the loop: a dry run, compiling in the pool, then checking and timing."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tiletune.client.kernel import Kernel
from tiletune.compat.environment import interpreting
from tiletune.core.backend import Backend
from tiletune.core.devices import INTERPRETER
from tiletune.core.errors import TiletuneError
from tiletune.core.records import Build, Problem, Status
from tiletune.core.tasks import Inputs, TaskFailure, TaskResult, TuningTask
from tiletune.core.values import Shape
from tiletune.tuner.compile.pool import CompilePool
from tiletune.tuner.lookahead import MOST_LATER_TASKS, Lookahead
from tiletune.tuner.measure.gpu_lock import card_lock
from tiletune.tuner.measure.machine import Machine
from tiletune.tuner.measure.runner import Runner, forget_loaded
from tiletune.tuner.processes.child import START_SECONDS, CallFailed, ChildProcess
from tiletune.tuner.shapes import check_fits
from tiletune.tuner.sweep.experience import NO_EXPERIENCE, Experience
from tiletune.tuner.sweep.finals import hold_finals, standing_finals
from tiletune.tuner.sweep.prepare import prepare
from tiletune.tuner.sweep.rechecks import Rechecker
from tiletune.tuner.sweep.runs import ConfigRunner, NewRunner
from tiletune.tuner.sweep.search_state import SearchState
from tiletune.tuner.sweep.trial_log import TrialLog

# NVIDIA's and AMD's. They show that compilers will be needed, well before the measuring process has found a GPU.
_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/kfd"))
_MEASURER = "tiletune.tuner.measure.measurer:Measurer"
LINGER_SECONDS = 5.0
# The share of a card's memory that must be free for a program to spare what an idle process holds.
_ROOM_TO_LINGER = 0.25


class Observer:
    """Follows a tuner. Any method may raise to stop it."""

    def began(self, task: TuningTask) -> None: ...

    def advanced(self, done: int, total: int) -> None: ...

    def waiting_for_card(self) -> None: ...

    def poll(self) -> None: ...


class Tuner:
    """`seconds` limits each run of a config. `modules` declare kernels beside the installed ones.

    With `opens_gpu` it does so at once, while the caller still gets its tasks ready.
    """

    def __init__(
        self,
        results: Backend,
        pool: CompilePool,
        modules: Sequence[str],
        gpu: int,
        seconds: float,
        opens_gpu: bool = False,
    ) -> None:
        self.results, self._pool, self._seconds = results, pool, seconds
        self._measurer = ChildProcess(_MEASURER, modules, gpu)
        self._experience: dict[tuple[str, Build], Experience] = {}
        self._announced: set[str] = set()
        self._lingering: threading.Timer | None = None
        # In the background, so that the caller's own imports overlap the start of the processes.
        starter = ThreadPoolExecutor(1)
        self._probing = starter.submit(self._start, opens_gpu)
        starter.shutdown(wait=False)

    @property
    def machine(self) -> Machine:
        return self._probing.result()

    def run(
        self, tasks: Sequence[TuningTask], observer: Observer | None = None, later: Sequence[TuningTask] = ()
    ) -> Iterator[TaskResult | TaskFailure]:
        """Tunes each task, and stores its trials and winner. One that fails does not keep the others from running.

        Meanwhile the pool compiles for the next `tasks`, and then for the `later` ones, which another call will
        probably be given.
        """
        observer = observer or Observer()
        for position, task in enumerate(tasks, 1):
            observer.began(task)
            result: TaskResult | TaskFailure
            try:
                check_fits(task, self.machine)
                coming = [*tasks[position : position + MOST_LATER_TASKS], *later[:MOST_LATER_TASKS]]
                if task.lease is None:  # A worker has registered by enrolling.
                    self._register(task, coming)
                with self._holding_card(observer):
                    result = self._tune(task, coming, observer)
            except TiletuneError as error:
                result = TaskFailure(task, error)
            yield result

    def complete_shape(self, kernel: Kernel, axes: Mapping[str, object]) -> Shape:
        """Fills in the axes that were left out. A workload is run for those that it decides itself, such as dtypes."""
        if (probe := kernel.shape_probe(axes)) is None:
            return kernel.parse_shape(axes)
        with self._holding_card(Observer()):
            try:
                shape: Shape = self._measurer.call("launched_shape", probe, seconds=max(START_SECONDS, self._seconds))
            except CallFailed as failure:
                raise TiletuneError(f"cannot run the workload of {probe}: {failure}") from failure
        return shape

    def make_room(self) -> None:
        """Like `rest`, for a program that goes on and may soon wait again: the process outlives its inputs a little."""
        self._stop_lingering()
        with contextlib.suppress(CallFailed):
            if self._measurer.pid and self._measurer.call("unload", seconds=self._seconds) >= _ROOM_TO_LINGER:
                self._lingering = threading.Timer(LINGER_SECONDS, self._measurer.discard)
                self._lingering.daemon = True
                return self._lingering.start()
        self.rest()

    def rest(self) -> None:
        """Gives the GPU's memory back until the next shape."""
        self._stop_lingering()
        self._measurer.discard()
        if "_lookahead" in vars(self):
            self._lookahead.forget()

    def close(self) -> None:
        """May be called from another thread; a sweep in flight raises `Stopped`."""
        self._measurer.close()

    @functools.cached_property
    def _lookahead(self) -> Lookahead:
        return Lookahead(self._pool, self.machine, self._experience_of)

    def _stop_lingering(self) -> None:
        if (timer := self._lingering) is not None:
            timer.cancel()
            timer.join()

    def _register(self, task: TuningTask, later: Sequence[TuningTask]) -> None:
        """Looking ahead reads the later kernels' results, which only a known kernel can have."""
        for name, spec in {each.spec.name: each.spec for each in later}.items():
            if name != task.spec.name and name not in self._announced and self.machine.device != INTERPRETER:
                self._announced.add(name)
                with contextlib.suppress(TiletuneError):  # Its own turn reports that.
                    self.results.register(self.machine.device, [spec])
        self.results.register(self.machine.device, [task.spec])

    def _experience_of(self, task: TuningTask) -> Experience:
        return self._experience.get((task.spec.name, task.build), NO_EXPERIENCE)

    def _tune(self, task: TuningTask, later: Sequence[TuningTask], observer: Observer) -> TaskResult:
        machine, experience, searched = self.machine, self._experience_of(task), None

        def new_runner(inputs: Inputs) -> Runner:
            return Runner(self._measurer, self._pool, machine.device, inputs, self._seconds, observer.poll)

        def after_trial(search: SearchState) -> None:
            nonlocal searched
            self._lookahead.follow(searched := search)

        try:
            if machine.device != INTERPRETER:
                self._lookahead.begin(task, later, self.results, new_runner)
            return tune(task, self.results, machine, new_runner, self._pool.size, observer, experience, after_trial)
        finally:
            self._lookahead.end()
            forget_loaded(self._measurer)
            if searched is not None:
                self._experience[task.spec.name, task.build] = experience.after(searched.progress)

    @contextlib.contextmanager
    def _holding_card(self, observer: Observer) -> Iterator[None]:
        def while_waiting() -> None:
            self.rest()  # Else the tuner that holds the card would see it as shared.
            observer.waiting_for_card()

        self._stop_lingering()
        machine = self.machine
        with contextlib.nullcontext() if machine.device == INTERPRETER else card_lock(machine.run.card, while_waiting):
            yield

    def _start(self, opens_gpu: bool) -> Machine:
        if not interpreting() and any(path.exists() for path in _DRIVER_FILES):
            self._pool.warm_up()  # First, as a fork waits until the server has imported torch.
        try:
            machine: Machine = self._measurer.call("describe", seconds=START_SECONDS)
        except CallFailed as failure:
            raise TiletuneError(f"cannot probe the GPU: {failure}; run `tiletune doctor`") from failure
        if machine.gpus:
            self._pool.warm_up()
        if machine.gpus and opens_gpu:
            # Not beside another tuner, which would see the card as shared. The first shape reports a failure.
            with contextlib.suppress(BlockingIOError, CallFailed), card_lock(machine.run.card, _refuse_to_wait):
                self._measurer.call("open_gpu", seconds=START_SECONDS)
        return machine


def _refuse_to_wait() -> None:
    raise BlockingIOError


def tune(
    task: TuningTask,
    results: Backend,
    machine: Machine,
    new_runner: NewRunner,
    compilers: int,
    observer: Observer,
    experience: Experience = NO_EXPERIENCE,
    after_trial: Callable[[SearchState], None] = lambda _: None,
) -> TaskResult:
    """Takes one task from its stored history to a stored winner."""
    problem = Problem(task.spec.name, task.shape, machine.device, task.build)
    plan, started = prepare(task, machine.device, new_runner), time.monotonic()
    search = SearchState(task, problem, plan, results, compilers, experience)
    progress, parts = search.progress, search.parts
    log = TrialLog(results, problem, machine.run, plan, progress, task.lease)
    rechecker = Rechecker(plan, progress, log, new_runner, task.is_provisional)

    def report_trial() -> None:
        after_trial(search)
        observer.advanced(search.sweep.done, search.sweep.total)

    _search(search, rechecker.runner, log, report_trial)
    stopped_early = search.sweep.has_stopped_early
    rechecker.settle_dissents()
    rechecker.recheck(progress.with_status(Status.DISPUTED))
    rechecker.measure(parts.untried_combinations())
    finals = standing_finals(progress, log, rechecker, is_replayed=plan.size is not None)
    finals = finals or hold_finals(progress, log, rechecker, parts, plan.inputs)
    tails = rechecker.check_tails([trial.config for trial in finals.trials])
    winner = log.store_finals(finals)
    tail = next((trial.reason for trial in tails if trial.config == winner.config), None)
    seconds = time.monotonic() - started
    return TaskResult(task, winner, finals.default, progress.statuses(), log.measured, seconds, tail, stopped_early)


def _search(search: SearchState, runner: ConfigRunner, log: TrialLog, after_trial: Callable[[], None]) -> None:
    sweep = search.sweep
    try:
        while not sweep.is_out_of_time:
            while configs := sweep.ask(runner.pending):
                for config in configs:
                    runner.submit(config, search.giving_up.applies_to(config))
            if not runner.pending:
                return
            log.record(trial := runner.next_trial())
            sweep.tell(trial)
            after_trial()
    finally:
        runner.abandon()
