"""Lets the tuner see what the code that it runs launches."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiletune.client.autotuning.kernel import AutotunedKernel
    from tiletune.client.autotuning.launch import AllowedConfig, Launch
    from tiletune.client.tunable import Tunable
    from tiletune.core.values import Shape


class Observer:
    def launching(self, launch: "Launch") -> None:
        """Before each launch of a decorated kernel."""

    def launched(self, launch: "Launch", chosen: "AllowedConfig", is_winner: bool) -> None:
        """After each launch or warm-up of a decorated kernel."""

    def config_read(self, kernel: "AutotunedKernel", config: Any) -> Any:
        """What the program gets for `best_config`, where the last launch took `config`."""
        return config

    def looked_up(self, tunable: "Tunable", shape: "Shape") -> None:
        """When a declared kernel is first looked up for a shape."""

    def installed(self) -> None:
        """When the program calls `install`."""

    def taken_over(self, kernel: "AutotunedKernel") -> None:
        """When a call of `triton.autotune` got ours."""


observer: Observer | None = None
