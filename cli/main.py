"""The console script. Every tuning process imports this module again, so it imports little itself."""

import atexit
import contextlib
import gc
import io
import os
import sys


def main() -> None:
    # Importing torch makes so many objects that collecting them, and freeing them at exit, would slow every command.
    gc.set_threshold(100_000)
    exit_code = 1

    @atexit.register  # The first to be registered runs last.
    def skip_teardown() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code)

    # A user's text may hold letters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    from tiletune.cli.app import run

    exit_code = run()
