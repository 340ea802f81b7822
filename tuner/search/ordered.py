"""Strategies whose order is fixed before the first result."""

import itertools
import random
from collections.abc import Sequence

from tiletune.core.values import Config


class Exhaustive:
    """Every config, in the declared order."""

    def __init__(self, configs: Sequence[Config], seed: int, hints: Sequence[int] = ()) -> None:
        self._told: set[int] = set()
        self._waiting = (index for index in self._order(len(configs), seed) if index not in self._told)

    def tell(self, index: int, time: float | None) -> None:
        self._told.add(index)

    def ask(self, count: int) -> list[int]:
        return list(itertools.islice(self._waiting, count))

    def _order(self, size: int, seed: int) -> Sequence[int]:
        return range(size)


class Random(Exhaustive):
    """A uniform sample, without repeats."""

    def _order(self, size: int, seed: int) -> Sequence[int]:
        return random.Random(seed).sample(range(size), size)


class Backwards(Exhaustive):
    """For a sweep that will try everything. Large tiles are declared last and compile slowest, so they start first."""

    def _order(self, size: int, seed: int) -> Sequence[int]:
        return range(size)[::-1]
