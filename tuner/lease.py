"""Keeps a worker's lease on a shape, and stops the tuning once the lease is lost."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tiletune.core.backend import Backend
from tiletune.core.errors import TiletuneError
from tiletune.core.jobs import Lease
from tiletune.tuner.processes.child import Stopped
from tiletune.tuner.retries import patiently
from tiletune.tuner.tuner import Observer

HEARTBEAT_SECONDS = 2.0


class LeaseKeeper(Observer):
    """Follows a worker's tuner, and raises `Stopped` in it when the lease is lost or `stop` is set.

    A tuner that takes no step for `stall_seconds` gets no more heartbeats, so its lease lapses.
    """

    def __init__(self, backend: Backend, stop: threading.Event, stall_seconds: float) -> None:
        self._backend, self._stop, self._stall_seconds = backend, stop, stall_seconds
        self._lost, self._last_step = threading.Event(), 0.0

    @property
    def is_lost(self) -> bool:
        return self._lost.is_set()

    @contextlib.contextmanager
    def holding(self, lease: Lease) -> Iterator[None]:
        """Renews the lease from another thread for as long as the block runs."""
        lost, ended = threading.Event(), threading.Event()
        self._lost, self._last_step = lost, time.monotonic()

        def keep_lease() -> None:
            while not lost.is_set() and not ended.wait(min(HEARTBEAT_SECONDS, lease.seconds / 5)):
                with contextlib.suppress(TiletuneError):  # The lease outlasts several missed beats.
                    is_stalled = time.monotonic() - self._last_step > self._stall_seconds
                    if not is_stalled and not self._backend.renew(lease.token):
                        lost.set()

        threading.Thread(target=keep_lease, name="tiletune-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def check_held(self, lease: Lease) -> None:
        """Raises `Stopped` if the lease is lost, without waiting for the next heartbeat."""
        if not patiently(lambda: self._backend.renew(lease.token), self._stop):
            self._lost.set()
            raise Stopped

    def poll(self) -> None:
        self._last_step = time.monotonic()
        if self.is_lost or self._stop.is_set():
            raise Stopped

    def waiting_for_card(self) -> None:
        self.poll()
