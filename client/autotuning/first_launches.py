"""Triton clears `reset_to_zero` and calls the autotuner's `pre_hook` when it has timed a new key, and at no other time.

Programs rely on both halves of that, so a launch here does the same although it times nothing.
"""

from collections.abc import Hashable
from typing import Any

from tiletune.client import resolver
from tiletune.client.autotuning.keys import identity
from tiletune.client.autotuning.launch import Launch
from tiletune.client.device import is_capturing
from tiletune.compat.autotuner import TIMES_A_LONE_CONFIG


class FirstLaunches(dict[Any, Any]):
    """Stands in for the autotuner's `cache`, and stays empty. Programs clear that to have configs chosen anew."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def clear(self) -> None:
        super().clear()
        self._seen.clear()
        resolver.current_resolver.plans.clear()

    def resets(self, launch: Launch) -> bool:
        """Whether Triton would time this launch."""
        if len(launch.kernel.autotuner.configs) < 2 or _key_of(launch) in self._seen or is_capturing():
            return False
        return TIMES_A_LONE_CONFIG or len(launch.modelled) > 1

    def note(self, launch: Launch) -> None:
        if len(launch.kernel.autotuner.configs) > 1:
            self._seen.add(_key_of(launch))


def _key_of(launch: Launch) -> Hashable:
    """As Triton's: the keys' values, unrounded, and every dtype."""
    arguments = launch.arguments
    values = [identity(arguments[key]) for key in launch.kernel.autotuner.keys if key in arguments]
    return *values, *(str(getattr(arguments.get(name), "dtype", "")) for name in launch.kernel.parameters)
