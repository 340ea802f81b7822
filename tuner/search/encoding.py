"""Configs as numbers that a model can learn from."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tiletune.core.values import Config

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_ABSENT = object()
# Labels beyond this many share columns, so that a parameter with a label per config cannot exhaust memory.
_MAX_LABEL_COLUMNS = 32


class EncodedSpace:
    """Stores which value each config has for each parameter. Features are built only for the configs asked about."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._choices: list[NDArray[np.int32]] = []
        self._value_features: list[Floats] = []
        for name in sorted(set().union(*configs)):
            column = [config.get(name, _ABSENT) for config in configs]
            position = {value: place for place, value in enumerate(dict.fromkeys(column))}
            if len(position) > 1:
                self._choices.append(np.fromiter(map(position.__getitem__, column), np.int32, len(column)))
                self._value_features.append(_value_features(list(position)))

    def features(self, indices: Indices) -> Floats:
        """A row per config, with every entry between 0 and 1."""
        columns = [table[choices[indices]] for choices, table in zip(self._choices, self._value_features, strict=True)]
        return np.hstack(columns) if columns else np.zeros((len(indices), 1))

    def changes_from(self, index: int, others: Indices) -> NDArray[np.int32]:
        """For each of `others`, the number of parameters in which it differs from config `index`."""
        changes = np.zeros(len(others), np.int32)
        for choices in self._choices:
            changes += choices[others] != choices[index]
        return changes

    def values_shared_with(self, index: int, others: Indices) -> NDArray[np.int32]:
        return len(self._choices) - self.changes_from(index, others)


def _value_features(values: list[object]) -> Floats:
    """A row per value of one parameter: numbers share a column, and any other value is a label with its own."""
    if len(values) == 2:
        return np.array([[0.0], [1.0]])
    numbers = sorted((value, row) for row, value in enumerate(values) if isinstance(value, int | float))
    labels = [row for row, value in enumerate(values) if not isinstance(value, int | float)]
    # Ranks, not magnitudes: the space's author has already spaced the values, be it by doubling or by counting.
    ranks = np.full((len(values), 1), 0.5)
    ranks[[row for _, row in numbers], 0] = np.linspace(0, 1, len(numbers))
    flags = np.zeros((len(values), min(len(labels), _MAX_LABEL_COLUMNS)))
    # Two labels then lie as far apart as the smallest number and the largest.
    flags[labels, np.arange(len(labels)) % _MAX_LABEL_COLUMNS] = np.sqrt(0.5)
    return np.hstack([ranks, flags]) if numbers else flags
