"""A tuner for one GPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tiletune.client.autotuning.kernel import AutotunedKernel
from tiletune.client.autotuning.workloads import check_given
from tiletune.client.registry import Declared
from tiletune.client.tunable import Tunable
from tiletune.core.backend import Results
from tiletune.core.devices import INTERPRETER
from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.records import Problem
from tiletune.core.values import Shape
from tiletune.tuner.compile.pool import CompilePool
from tiletune.tuner.measure.gpu_lock import card_lock
from tiletune.tuner.measure.recipes import Recipe, code_of
from tiletune.tuner.measure.recorded_recipes import FromWorkload
from tiletune.tuner.measure.runner import Runner
from tiletune.tuner.processes.child import START_SECONDS, CallFailed, ChildProcess
from tiletune.tuner.recording.entries import Recorded
from tiletune.tuner.shapes import check_fits
from tiletune.tuner.sweep.prepare import Subject, declared_subject
from tiletune.tuner.sweep.prepare_recorded import recorded_subject, workload_subject
from tiletune.tuner.sweep.sweep import Observer, SearchOptions, Sweep, TaskResult

if TYPE_CHECKING:
    from tiletune.tuner.measure.measurer import Machine


class Tuner:
    """`seconds` limits each run of a config. `modules` declare kernels beside the installed ones."""

    def __init__(self, results: Results, pool: CompilePool, modules: Sequence[str], gpu: int, seconds: float) -> None:
        self.results, self._pool, self._seconds = results, pool, seconds
        self._bench = ChildProcess("tiletune.tuner.measure.measurer:Measurer", modules, gpu)
        # In the background, so that the caller's own imports overlap the start of the processes.
        starter = ThreadPoolExecutor(1)
        self._probing = starter.submit(self._start)
        starter.shutdown(wait=False)

    @property
    def machine(self) -> "Machine":
        return self._probing.result()

    def check_fits(self, kernel: Declared | Recorded, shape: Shape) -> None:
        """Refuses what cannot be tuned here, before any work."""
        device = self.machine.device
        if isinstance(kernel, Tunable):
            check_fits(kernel, shape, device, self.machine.memory)
        elif isinstance(kernel, AutotunedKernel):
            check_given(kernel, shape)
        elif kernel.device != device:
            raise BadInput(
                f"{kernel.name} was launched on {kernel.device.name}, not {device.name}; choose it with --gpu"
            )
        elif kernel.build.triton != self.machine.triton:
            raise BadInput(
                f"{kernel.name} was launched with Triton {kernel.build.triton}, and this command has "
                f"{self.machine.triton}; run the tiletune of the program's environment"
            )

    def workload_shape(self, kernel: AutotunedKernel, axes: Mapping[str, object]) -> Shape:
        """Runs the workload to learn the axes that it decides itself, such as strides and other tensors' dtypes."""
        given = {name: kernel.spec.axis(name).parse(value) for name, value in axes.items()}
        check_given(kernel, given)
        recipe = FromWorkload(kernel.name, given, "cold", code=code_of(kernel), seed=0)
        with self._card(Observer()):
            try:
                shape: Shape = self._bench.call("launched_shape", recipe, seconds=max(START_SECONDS, self._seconds))
            except CallFailed as failure:
                raise TiletuneError(f"cannot run the workload of {recipe}: {failure}") from failure
        return shape

    def tune(
        self, kernel: Declared | Recorded, shape: Shape, options: SearchOptions, observer: Observer | None = None
    ) -> TaskResult:
        self.check_fits(kernel, shape)
        device, run, watcher = self.machine.device, self.machine.run, observer or Observer()
        self.results.register(device, [kernel.spec])

        def new_runner(recipe: Recipe) -> Runner:
            return Runner(self._bench, self._pool, device, recipe, self._seconds, watcher.poll)

        problem = Problem(kernel.name, shape, device, kernel.build)
        with self._card(watcher):
            subject = _subject(kernel, shape, options.seed, new_runner)
            return Sweep(subject, problem, run, self.results, new_runner, options, watcher).run(self._pool.size)

    def rest(self) -> None:
        """Gives the GPU's memory back until the next shape."""
        self._bench.discard()

    def close(self) -> None:
        """May be called from another thread; a sweep in flight raises `Stopped`."""
        self._bench.close()

    @contextlib.contextmanager
    def _card(self, watcher: Observer) -> Iterator[None]:
        def while_waiting() -> None:
            self.rest()  # Else the tuner that holds the card would see it as shared.
            watcher.waiting_for_card()

        machine = self.machine
        with contextlib.nullcontext() if machine.device == INTERPRETER else card_lock(machine.run.card, while_waiting):
            yield

    def _start(self) -> "Machine":
        try:
            machine: Machine = self._bench.call("describe", seconds=START_SECONDS)
        except CallFailed as failure:
            raise TiletuneError(f"cannot probe the GPU: {failure}; run `tiletune doctor`") from failure
        if machine.gpus:
            self._pool.warm_up()
        return machine


def _subject(kernel: Declared | Recorded, shape: Shape, seed: int, new_runner: Callable[[Recipe], Runner]) -> Subject:
    if isinstance(kernel, Tunable):
        return declared_subject(kernel, shape, seed)
    if isinstance(kernel, AutotunedKernel):
        return workload_subject(kernel, shape, seed, new_runner)
    return recorded_subject(kernel, new_runner)
