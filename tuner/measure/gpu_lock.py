"""The lock that lets one tuner at a time use a card."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# Not TMPDIR, which differs between users and batch jobs.
LOCK_FOLDER = "/tmp"


@contextlib.contextmanager
def card_lock(card: str, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Keeps two tuners, of any users, from timing on one card at once. It ends with the process that holds it."""
    path = Path(LOCK_FOLDER if os.access(LOCK_FOLDER, os.W_OK) else tempfile.gettempdir(), f"tiletune-{card}.lock")
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        path.chmod(0o644)
    with path.open() as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            while_waiting()
            time.sleep(0.1)
        yield
