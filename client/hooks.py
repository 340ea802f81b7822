"""Lets the tuner see what the code that it runs launches."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiletune.client.autotuning.kernel import Decorated
    from tiletune.client.autotuning.launch import Launch, Survivor
    from tiletune.client.tunable import Tunable
    from tiletune.core.values import Shape


class Observer:
    def launching(self, launch: "Launch") -> None:
        """Before each launch of a decorated kernel."""

    def launched(self, launch: "Launch", survivor: "Survivor", is_winner: bool) -> None:
        """After each launch or warm-up of a decorated kernel."""

    def config_read(self, kernel: "Decorated", config: Any) -> Any:
        """What the program gets for `best_config`, where the last launch took `config`."""
        return config

    def settled(self, tunable: "Tunable", shape: "Shape") -> None:
        """When a declared kernel is first looked up for a shape."""

    def installed(self) -> None:
        """When the program calls `install`."""

    def taken_over(self, kernel: "Decorated") -> None:
        """When a call of `triton.autotune` got ours."""


observer: Observer | None = None
