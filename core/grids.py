"""Grids: a compact way to write many configs or shapes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Grid: TypeAlias = Mapping[str, Sequence[Any]]


def expand(grids: Sequence[Grid]) -> Iterator[dict[str, Any]]:
    """Every combination of each grid's values."""
    for grid in grids:
        for values in itertools.product(*grid.values()):
            yield dict(zip(grid, values, strict=True))


def contains(grids: Sequence[Grid], point: Mapping[str, Any]) -> bool:
    # Types count: 128.0 equals 128, but Triton refuses it as a block size.
    return any(
        grid.keys() == point.keys()
        and all(any(type(v) is type(point[name]) and v == point[name] for v in values) for name, values in grid.items())
        for grid in grids
    )
