"""The server that child processes are forked from. It has imported torch, so replacing a child is quick."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import tempfile
from collections.abc import Iterator

from tiletune.tuner.processes.child import kill_all

_LONGEST_SOCKET_FOLDER = 64


def start_fork_server() -> None:
    """Returns at once. Call it from the main thread: the server and all its forks end with the calling thread."""
    multiprocessing.set_forkserver_preload(["tiletune.tuner.processes.preload"])
    with _short_temporary_path():
        multiprocessing.forkserver.ensure_running()
    # At exit multiprocessing sends its children SIGTERM, which they ignore, and waits for them.
    atexit.register(kill_all)


@contextlib.contextmanager
def _short_temporary_path() -> Iterator[None]:
    """The fork server's socket lies there, and a socket's path has about 100 bytes at most."""
    folder = tempfile.gettempdir()
    tempfile.tempdir = folder if len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    try:
        yield
    finally:
        tempfile.tempdir = folder
