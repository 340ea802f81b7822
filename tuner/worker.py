"""The worker loop: claims jobs for one GPU and tunes them."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping

from tiletune.client.declaration import Tunable
from tiletune.core.device import Device
from tiletune.core.errors import CodeChanged, TiletuneError
from tiletune.core.jobs import Lease, Progress
from tiletune.core.records import Trial
from tiletune.core.values import describe
from tiletune.tuner.processes import Stopped, explain
from tiletune.tuner.search import DEFAULT_STRATEGY, strategy_named
from tiletune.tuner.shapes import valid_shape
from tiletune.tuner.sweep import Observer, Options
from tiletune.tuner.tuner import Tuner

POLL_SECONDS = 0.25
HEARTBEAT_SECONDS = 1.0
REST_AFTER_SECONDS = 10.0
RETRY_SECONDS = 5.0

log = logging.getLogger("tiletune.worker")


class _Attempt(Observer):
    def __init__(self, stop: threading.Event) -> None:
        self.progress, self.lost, self._stop = Progress(), False, stop

    def recorded(self, trial: Trial) -> None:
        self.progress = Progress(self.progress.shapes_done, self.progress.trials + 1)

    def waiting_for_card(self) -> None:
        self.poll()

    def poll(self) -> None:
        if self.lost or self._stop.is_set():
            raise Stopped


class Worker:
    def __init__(self, tuner: Tuner, tunables: Mapping[str, Tunable], after_job: Callable[[Device], None]) -> None:
        self._tuner, self._results, self._tunables, self._after_job = tuner, tuner.results, tunables, after_job

    def run(self, stop: threading.Event, until_idle: bool = False) -> None:
        device = self._tuner.machine.device
        self._results.register(device, [tunable.spec for tunable in self._tunables.values()])
        strategy_named(DEFAULT_STRATEGY)  # Imports its libraries now, and not during the first job.
        log.info("worker ready on %s for %s", device.name, ", ".join(self._tunables))
        last_busy = time.monotonic()
        while not stop.is_set():
            try:
                if lease := self._results.claim(device, self._tunables):
                    self._work_on(lease, stop)
                    last_busy = time.monotonic()
                    continue
            except CodeChanged:
                raise
            except TiletuneError as error:
                log.warning("%s; trying again in %g s", error, RETRY_SECONDS)
                stop.wait(RETRY_SECONDS)
                continue
            if until_idle:
                return
            if time.monotonic() - last_busy > REST_AFTER_SECONDS:
                self._tuner.rest()
            stop.wait(POLL_SECONDS)

    def _work_on(self, lease: Lease, stop: threading.Event) -> None:
        attempt, ended = _Attempt(stop), threading.Event()

        def keep_lease() -> None:
            while not ended.wait(HEARTBEAT_SECONDS) and not attempt.lost:
                with contextlib.suppress(TiletuneError):  # The lease outlasts many missed beats.
                    attempt.lost = not self._results.renew(lease, attempt.progress)

        threading.Thread(target=keep_lease, name="tiletune-heartbeat", daemon=True).start()
        try:
            errors = self._tune_shapes(lease, attempt)
        except Stopped:
            log.info("job %d: %s", lease.job.id, "cancelled or taken over" if attempt.lost else "handed back")
            self._results.release(lease)
        except CodeChanged:
            self._results.release(lease)
            raise
        else:
            self._after_job(self._tuner.machine.device)
            self._results.finish(lease, attempt.progress, "\n".join(errors) or None)
        finally:
            ended.set()

    def _tune_shapes(self, lease: Lease, attempt: _Attempt) -> list[str]:
        """A shape that fails does not keep the others from being tuned."""
        job, errors = lease.job, []
        tunable = self._tunables[job.kernel]
        for shape in job.shapes:
            attempt.poll()
            try:
                outcome = self._tuner.tune(tunable, valid_shape(tunable, shape), Options(budget=job.budget), attempt)
            except (Stopped, CodeChanged):
                raise
            except Exception as error:  # A declaration's own code may raise anything.
                errors.append(str(error) if isinstance(error, TiletuneError) else explain(error))
                log.warning("job %d: %s", job.id, errors[-1])
            else:
                winner = outcome.winner
                log.info(
                    "job %d: %s %s: %.2f us with %s",
                    *(job.id, job.kernel, describe(shape), winner.time_us, describe(winner.config)),
                )
                attempt.progress = Progress(attempt.progress.shapes_done + 1, attempt.progress.trials)
        return errors
