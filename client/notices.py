"""How the client tells a program of trouble."""

import logging
import warnings

log = logging.getLogger("tiletune.client")


def warn(message: str) -> None:
    """Where warnings are errors, it logs instead: the trouble is ours, and the program can go on."""
    try:
        warnings.warn(message, stacklevel=2)
    except Warning:
        log.warning("%s", message)
