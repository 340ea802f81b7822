"""A pytest process keeps one fork server for measuring, and starts the product's own only to compile."""

import contextlib
import multiprocessing
from multiprocessing import forkserver
from unittest import mock

from tiletune.tuner.processes.fork_server import start_fork_server

_set_preload = multiprocessing.set_forkserver_preload


def preload_the_interpreter():
    """It takes effect when a test first starts the fork server."""
    multiprocessing.set_forkserver_preload = lambda modules: _set_preload([*modules, "tests.support.preload"])


@contextlib.contextmanager
def unchanged_fork_server():
    server = forkserver.ForkServer()
    methods = ("ensure_running", "connect_to_new_process", "set_forkserver_preload")
    with (
        mock.patch.multiple(forkserver, **{name: getattr(server, name) for name in methods}),
        mock.patch.object(multiprocessing, "set_forkserver_preload", _set_preload),
    ):
        start_fork_server()
        try:
            yield
        finally:
            server._stop()
