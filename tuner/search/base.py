"""What every search strategy offers."""

from collections.abc import Sequence
from typing import Protocol

from tiletune.core.values import Config


class Strategy(Protocol):
    """Chooses what to try. It sees only a space and results, and speaks of configs by their index in the space."""

    def __init__(self, configs: Sequence[Config], seed: int, hints: Sequence[int] = ()) -> None:
        """`hints` did well on related problems, most promising first. Configs need not all have the same keys."""

    def tell(self, index: int, time: float | None) -> None:
        """Reports a result, asked for or not; None is a failure. A later result replaces an earlier one."""

    def ask(self, count: int) -> list[int]:
        """`count` configs that were neither asked for nor told before; fewer only when the space runs out."""
