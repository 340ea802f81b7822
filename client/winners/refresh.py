"""Repeats a call in a background thread."""

import contextlib
import os
import threading
from collections.abc import Callable

from tiletune.client.notices import log


class RefreshThread:
    def __init__(self, seconds: float, call: Callable[[], None]) -> None:
        self._seconds, self._call = seconds, call
        # By process: a forked child has no thread until it asks for one, and must not touch its parent's event.
        self._stops: dict[int, threading.Event] = {}

    def ensure_running(self) -> None:
        stop = threading.Event()
        if self._stops.setdefault(os.getpid(), stop) is stop:
            with contextlib.suppress(RuntimeError):  # The process is exiting, or may have no more threads.
                threading.Thread(target=self._run, args=(stop,), name="tiletune-refresh", daemon=True).start()

    def stop(self) -> None:
        self._stops.setdefault(os.getpid(), threading.Event()).set()

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(self._seconds):
            try:
                self._call()
            except Exception as error:
                log.debug("tiletune keeps its configs, as a refresh failed: %r", error)
