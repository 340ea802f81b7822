"""What NVML says about a card. Nothing here changes a setting."""

import contextlib
from typing import Any

import pynvml

# The software power cap is left out: every large matmul meets it, in production too.
_THROTTLES = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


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
