"""Repeats a worker's calls to its backend until they are answered."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import tenacity

from tiletune.core.backend import Backend
from tiletune.core.errors import Denied, Unavailable
from tiletune.tuner.processes.child import Stopped

Answer = TypeVar("Answer")

LONGEST_PAUSE_SECONDS = 5.0

log = logging.getLogger("tiletune.worker")


def patiently(
    call: Callable[[], Answer],
    stop: threading.Event,
    also_denied: bool = True,
    longest_pause: float = LONGEST_PAUSE_SECONDS,
) -> Answer:
    """Returns what `call` does, outlasting an outage and, if `also_denied`, the replacing of a token.

    Raises `Stopped` if it fails once `stop` is set.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((Unavailable, Denied) if also_denied else Unavailable),
        wait=tenacity.wait_exponential(multiplier=0.1, max=longest_pause),
        stop=tenacity.stop_when_event_set(stop),
        sleep=cast("Callable[[float], None]", stop.wait),
        before_sleep=_warn_once,
        retry_error_callback=_give_up,
    )
    return retrying(call)


def patient(backend: Backend, stop: threading.Event) -> Backend:
    """Returns the same backend with every method called `patiently`, so that a tuner need not know of outages."""
    return cast("Backend", _Patient(backend, stop))


class _Patient:
    def __init__(self, backend: Backend, stop: threading.Event) -> None:
        self._backend, self._stop = backend, stop

    def __getattr__(self, name: str) -> Any:
        if not callable(member := getattr(self._backend, name)):
            return member
        return lambda *arguments, **options: patiently(functools.partial(member, *arguments, **options), self._stop)


def _warn_once(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 1 and state.outcome:
        log.warning("%s; this worker keeps trying", state.outcome.exception())


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    raise Stopped from state.outcome.exception() if state.outcome else None
