"""The part of a kernel's declaration that says which configs it accepts."""

from collections.abc import Callable, Sequence

from tiletune.core.grids import Grid
from tiletune.core.values import Config, Shape


class Space:
    """Holds what a `Tunable` takes as `space`, `default` and `constraint`."""

    def __init__(
        self,
        grids: Sequence[Grid],
        default: Callable[[Shape], Config],
        constraint: Callable[[Config, Shape], bool] = lambda config, shape: True,
    ) -> None:
        self.grids, self.default, self.constraint = grids, default, constraint
        # Sets, as a lookup may ask about many winners. Types count: Triton refuses 128.0 as a block size.
        self._settings = [
            (len(grid), {(name, type(value), value) for name, values in grid.items() for value in values})
            for grid in grids
        ]

    def allows(self, config: Config, shape: Shape) -> bool:
        """Whether the config is in a grid and passes the constraint, or is the shape's default."""
        chosen = {(name, type(value), value) for name, value in config.items()}
        for size, settings in self._settings:
            if size == len(chosen) and chosen <= settings and self.constraint(config, shape):
                return True
        return config == self.default(shape)
