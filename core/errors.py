"""Errors whose message is written for the user."""

from collections.abc import Iterable


class TiletuneError(Exception):
    """A failure whose message names the cause and the remedy."""


class BadInput(TiletuneError, ValueError):
    """The caller asked for something that cannot be done."""


class NotFound(BadInput):
    """The caller named something that does not exist."""


class CodeChanged(TiletuneError):
    """This process has other kernel code than the processes that it starts, so it must not record their results."""


def unknown_kernel(name: str, known: Iterable[str]) -> NotFound:
    return NotFound(f"unknown kernel {name!r}; known kernels: {', '.join(sorted(known)) or 'none'}")
