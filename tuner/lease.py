"""One attempt at one shape: the lease, its heartbeat, and the results that are stored under it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tiletune.core.backend import Dispatcher, History
from tiletune.core.devices import Device
from tiletune.core.errors import Denied, TiletuneError, Unavailable
from tiletune.core.jobs import Lease
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Finals, Problem, Run, Trial, Winner
from tiletune.core.values import Config
from tiletune.tuner.processes.child import Stopped
from tiletune.tuner.tuner import Observer

Answer = TypeVar("Answer")

HEARTBEAT_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 5.0

log = logging.getLogger("tiletune.worker")


def patiently(call: Callable[[], Answer], stop: threading.Event, also_denied: bool = True) -> Answer:
    """Outlasts an outage and, if `also_denied`, the replacing of a token."""
    pause = first_pause = 0.1
    while True:
        try:
            return call()
        except (Unavailable, Denied) as error:
            if isinstance(error, Denied) and not also_denied:
                raise
            if stop.is_set():
                raise Stopped from error
            if pause == first_pause:
                log.warning("%s; this worker keeps trying", error)
        stop.wait(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


class LeaseKeeper(Observer):
    """The `Results` of a worker's tuner. It stops the sweep when the lease is lost or the worker is told to end."""

    def __init__(self, dispatcher: Dispatcher, stop: threading.Event, stall_seconds: float) -> None:
        self._dispatcher, self._stop, self._stall_seconds = dispatcher, stop, stall_seconds
        self._token, self._lost, self._last_step = "", threading.Event(), 0.0

    @property
    def is_lost(self) -> bool:
        return self._lost.is_set()

    @contextlib.contextmanager
    def holding(self, lease: Lease) -> Iterator[None]:
        lost, ended = threading.Event(), threading.Event()
        self._token, self._lost, self._last_step = lease.token, lost, time.monotonic()

        def keep_lease() -> None:
            while not lost.is_set() and not ended.wait(min(HEARTBEAT_SECONDS, lease.seconds / 5)):
                with contextlib.suppress(TiletuneError):  # The lease outlasts several missed beats.
                    is_stalled = time.monotonic() - self._last_step > self._stall_seconds
                    if not is_stalled and not self._dispatcher.renew(lease.token):
                        lost.set()

        threading.Thread(target=keep_lease, name="tiletune-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def poll(self) -> None:
        self._last_step = time.monotonic()
        if self.is_lost or self._stop.is_set():
            raise Stopped

    def waiting_for_card(self) -> None:
        self.poll()

    def register(self, device: Device, specs: Sequence[KernelSpec]) -> None:
        """Enrolling has done it."""

    def history(self, problem: Problem) -> History:
        return patiently(lambda: self._dispatcher.history(problem), self._stop)

    def hints(self, problem: Problem) -> Sequence[Config]:
        return patiently(lambda: self._dispatcher.hints(problem), self._stop)

    def add_trials(self, problem: Problem, run: Run, trials: Sequence[Trial], /) -> None:
        patiently(lambda: self._dispatcher.add_trials(problem, run, trials, token=self._token), self._stop)

    def add_finals(self, problem: Problem, run: Run, finals: Finals, outdated: Sequence[str] = ()) -> Winner | None:
        winner = patiently(
            lambda: self._dispatcher.add_finals(problem, run, finals, outdated, token=self._token), self._stop
        )
        if winner is None and not patiently(lambda: self._dispatcher.renew(self._token), self._stop):
            self._lost.set()
            raise Stopped
        return winner
