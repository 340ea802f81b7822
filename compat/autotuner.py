"""The parts of Triton's autotuner that ours builds on, or takes the place of."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from triton.runtime import autotuner
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import AutotunerError
from triton.runtime.jit import KernelInterface

from tiletune.core.records import Build

__all__ = [
    "TIMES_A_LONE_CONFIG",
    "Autotuner",
    "AutotunerError",
    "Heuristics",
    "prune",
    "tritons_autotune",
    "warm_up",
]

TIMES_A_LONE_CONFIG = Build(triton.__version__, "").version < (3, 8)
"""Whether Triton times a launch for which pruning has left one config."""


def prune(
    configs: Sequence[Any], positional: Mapping[str, Any], kwargs: dict[str, Any], rules: Mapping[str, Any]
) -> list[Any]:
    """Prunes as Triton does. `rules` has `early_config_prune`, `perf_model` and `configs_top_k`."""
    # Triton's method reads the arguments from the autotuner, which threads share, so it gets a stand-in.
    stand_in = SimpleNamespace(configs=list(configs), nargs=dict(positional), **rules)
    return list(Autotuner.prune_configs(stand_in, kwargs))


def warm_up(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `kernel.run` once with `warmup=True`, where an autotuner's own method would compile every config."""
    return KernelInterface.warmup(kernel, *args, **kwargs)


def tritons_autotune(*args: Any, **kwargs: Any) -> Any:
    """Triton's own decorator, even after `install()`."""
    return autotuner.autotune(*args, **kwargs)
