"""Errors whose message is written for the user."""

from collections.abc import Iterable


class TiletuneError(Exception):
    """A failure whose message names the cause and the remedy."""


class BadInput(TiletuneError, ValueError):
    """The caller asked for something that cannot be done."""


class NotFound(BadInput):
    """The caller named something that does not exist."""


class Denied(BadInput):
    """The caller is not allowed to do this."""


class QueueFull(BadInput):
    """The request may succeed once the queue is shorter."""


class Unavailable(TiletuneError):
    """The database or the service does not answer now. The same call may succeed later."""


class Unfit(TiletuneError):
    """This process cannot tune anything, so no shape is to blame."""


class CodeChanged(Unfit):
    """This process has other kernel code than the processes that it starts, so it must not record their results."""


def unknown_kernel(name: str, known: Iterable[str]) -> NotFound:
    return NotFound(f"unknown kernel {name!r}; known kernels: {', '.join(sorted(known)) or 'none'}")
