"""A tuner for one GPU."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tiletune.client.declaration import Tunable
from tiletune.core.device import INTERPRETER
from tiletune.core.errors import TiletuneError
from tiletune.core.records import Problem
from tiletune.core.results import Results
from tiletune.core.values import Shape
from tiletune.tuner.card import card_lock
from tiletune.tuner.compile_pool import CompilePool
from tiletune.tuner.processes import START_SECONDS, CallFailed, Disposable
from tiletune.tuner.runner import Runner
from tiletune.tuner.shapes import check_fits
from tiletune.tuner.sweep import Observer, Options, Outcome, Sweep

if TYPE_CHECKING:
    from tiletune.tuner.bench import Machine


class Tuner:
    """`seconds` limits each run of a config. `modules` declare kernels beside the installed ones."""

    def __init__(self, results: Results, pool: CompilePool, modules: Sequence[str], gpu: int, seconds: float) -> None:
        self.results, self._pool, self._seconds = results, pool, seconds
        self._bench = Disposable("tiletune.tuner.bench:Bench", modules, gpu)
        # In the background, so that the caller's own imports overlap the start of the processes.
        starter = ThreadPoolExecutor(1)
        self._probing = starter.submit(self._start)
        starter.shutdown(wait=False)

    @property
    def machine(self) -> "Machine":
        return self._probing.result()

    def check_fits(self, tunable: Tunable, shape: Shape) -> None:
        check_fits(tunable, shape, self.machine.device, self.machine.memory)

    def tune(self, tunable: Tunable, shape: Shape, options: Options, observer: Observer | None = None) -> Outcome:
        self.check_fits(tunable, shape)
        device, run, watcher = self.machine.device, self.machine.run, observer or Observer()
        self.results.register(device, [tunable.spec])

        def new_runner(for_shape: Shape, seed: int) -> Runner:
            return Runner(self._bench, self._pool, device, tunable, for_shape, seed, self._seconds, watcher.poll)

        def while_waiting() -> None:
            self.rest()  # Else the tuner that holds the card would see it as shared.
            watcher.waiting_for_card()

        problem = Problem(tunable.name, shape, device, tunable.build)
        with contextlib.nullcontext() if device == INTERPRETER else card_lock(run.card, while_waiting):
            return Sweep(tunable, problem, run, self.results, new_runner, options, watcher).run(self._pool.size)

    def rest(self) -> None:
        """Gives the GPU's memory back until the next shape."""
        self._bench.discard()

    def close(self) -> None:
        """May be called from another thread; a sweep in flight raises `Stopped`."""
        self._bench.close()

    def _start(self) -> "Machine":
        try:
            machine: Machine = self._bench.call("describe", seconds=START_SECONDS)
        except CallFailed as failure:
            raise TiletuneError(f"cannot probe the GPU: {failure}; run `tiletune doctor`") from failure
        if machine.gpus:
            self._pool.warm_up()
        return machine
