"""Times a program's first launches, from inside it."""

import time
import warnings
from collections.abc import Callable
from typing import Any

from benchmarks.own_kernels.device import synchronize


def timed(launch: Callable[[], object]) -> dict[str, Any]:
    """tiletune warns when it launches a default config, which would make its start look better than it is."""
    synchronize()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        started = time.perf_counter()
        launch()
        synchronize()
        times = {"launches": time.perf_counter() - started, "finished_at": time.time()}
    return times | {"warnings": [text for each in caught if (text := str(each.message)).startswith("tiletune")]}
