"""The physical card: its lock, and what NVML says about it. Nothing here changes a setting."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml

# Not TMPDIR, which differs between users and batch jobs.
LOCK_FOLDER = "/tmp"
# The software power cap is left out: every large matmul meets it, in production too.
_THROTTLES = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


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


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


class Monitor:
    """Notices a throttled or shared card. Where NVML cannot tell, it notices nothing."""

    def __init__(self, card: str) -> None:
        self._handle: Any = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(card)

    def disturbance(self) -> str | None:
        if self._handle is None:
            return None
        with contextlib.suppress(pynvml.NVMLError):
            # Counted, not identified: in a container NVML reports the host's process ids.
            if len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) > 1:
                return "the card is shared with another process"
        with contextlib.suppress(pynvml.NVMLError):
            active = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
            if reasons := sorted({reason for bit, reason in _THROTTLES.items() if active & bit}):
                return f"the card is throttled: {', '.join(reasons)}"
        return None
