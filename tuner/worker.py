"""The worker loop: claims shapes for one GPU and tunes them."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping

from tiletune.client.kernel import Kernel
from tiletune.core.backend import Dispatcher, Results
from tiletune.core.devices import Device
from tiletune.core.errors import Denied, NotFound, TiletuneError, Unavailable, Unfit
from tiletune.core.jobs import Lease, Offer
from tiletune.core.tasks import SearchOptions, TaskFailure
from tiletune.core.values import describe
from tiletune.tuner.lease import LeaseKeeper, patiently
from tiletune.tuner.processes.child import START_SECONDS, Stopped, explain
from tiletune.tuner.shapes import task_for
from tiletune.tuner.tuner import Tuner

# Jobs come in bursts, so a worker asks less often the longer it has been idle.
POLL_SECONDS = (0.05, 1.0)
REST_AFTER_SECONDS = 10.0

log = logging.getLogger("tiletune.worker")


class Worker:
    """`trial_seconds` is the tuner's time limit. Code that hangs outside that limit lets the lease lapse."""

    def __init__(
        self, dispatcher: Dispatcher, new_tuner: Callable[[Results], Tuner], stop: threading.Event, trial_seconds: float
    ) -> None:
        self._dispatcher, self._stop, self._is_enrolled = dispatcher, stop, False
        self._attempts = LeaseKeeper(dispatcher, stop, stall_seconds=2 * (START_SECONDS + trial_seconds))
        self.tuner = new_tuner(self._attempts)
        self._tunables: Mapping[str, Kernel] = {}

    def enrol(self, tunables: Mapping[str, Kernel], waits: bool) -> None:
        """If it `waits`, the service may start later than the worker. A wrong token is an error either way."""
        self._tunables, told = tunables, False
        while True:
            try:
                self._dispatcher.enrol(self._offer())
                self._is_enrolled = True
                return
            except Unavailable as error:
                if not waits:
                    raise
                if not told:
                    log.warning("%s; this worker keeps trying", error)
                    told = True
            if self._stop.wait(POLL_SECONDS[1]):
                return

    def run(self, until_idle: bool, share: Callable[[Device], None]) -> None:
        """`share` is called whenever the winners may have changed."""
        machine = self.tuner.machine
        log.info("worker %s ready on %s for %s", machine.run.id, machine.device.name, ", ".join(self._tunables))
        last_busy = time.monotonic()
        try:
            while not self._stop.is_set():
                if lease := patiently(self._claim, self._stop, also_denied=not until_idle):
                    self._work_on(lease, share)
                    last_busy = time.monotonic()
                elif until_idle:
                    return
                else:
                    with contextlib.suppress(Unavailable):
                        share(machine.device)
                    if (idle := time.monotonic() - last_busy) > REST_AFTER_SECONDS:
                        self.tuner.rest()
                    self._stop.wait(min(POLL_SECONDS[0] + idle / 20, POLL_SECONDS[1]))
        except Stopped:
            pass
        finally:
            self.leave()

    def leave(self) -> None:
        """Hands its shape back. Any thread may call it."""
        if self._is_enrolled:
            self._is_enrolled = False
            with contextlib.suppress(TiletuneError):  # The lease then lapses.
                self._dispatcher.leave(self.tuner.machine.run.id)

    def _offer(self) -> Offer:
        machine, tunables = self.tuner.machine, self._tunables.values()
        builds = {tunable.name: tunable.build for tunable in tunables}
        return Offer(machine.run, machine.device, [tunable.spec for tunable in tunables], builds)

    def _claim(self) -> Lease | None:
        try:
            return self._dispatcher.claim(self.tuner.machine.run.id)
        except (Unavailable, Denied):
            self.tuner.rest()
            raise
        except NotFound:  # It was silent for so long that it was forgotten, or the database is a new one.
            self._dispatcher.enrol(self._offer())
            return self._dispatcher.claim(self.tuner.machine.run.id)

    def _work_on(self, lease: Lease, share: Callable[[Device], None]) -> None:
        with self._attempts.holding(lease):
            try:
                error = self._tune(lease)
            except Stopped:
                log.info(
                    "job %d: %s", lease.job, "cancelled or taken over" if self._attempts.is_lost else "handed back"
                )
                return
            with contextlib.suppress(Unavailable):
                share(self.tuner.machine.device)
            patiently(lambda: self._dispatcher.finish(lease.token, error), self._stop)

    def _tune(self, lease: Lease) -> str | None:
        """Returns why the shape failed, if it did."""
        tunable = self._tunables[lease.kernel]
        try:
            shape = tunable.parse_shape(lease.shape)
            (outcome,) = self.tuner.run([task_for(tunable, shape, SearchOptions(budget=lease.budget))], self._attempts)
            if isinstance(outcome, TaskFailure):
                raise outcome.error
        except (Stopped, Unfit):
            raise
        except Exception as error:  # A declaration's own code may raise anything.
            reason = str(error) if isinstance(error, TiletuneError) else explain(error)
            log.warning("job %d: %s", lease.job, reason)
            return reason
        if outcome.disagreement:
            log.warning("job %d: %s", lease.job, outcome.disagreement)
        subject, winner = f"{lease.kernel} {describe(shape)}", outcome.winner
        log.info("job %d: %s: %.2f us with %s", lease.job, subject, winner.time_us, describe(winner.config))
        return None
