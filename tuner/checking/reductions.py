"""A reduction that a program applied to a kernel's output, in a form that can be repeated for any config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

SUMS = frozenset({"sum", "mean"})
REDUCTIONS = SUMS | {"amax", "amin", "max", "min", "logsumexp", "any", "all"}


@dataclass(frozen=True)
class ByConfig:
    """A number that the program worked out from `best_config`."""

    values: Mapping[str, Any]


class Step(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply(self, tensor: torch.Tensor, config: str) -> torch.Tensor:
        def number(value: Any) -> Any:
            return value.values[config] if isinstance(value, ByConfig) else value

        if not callable(found := getattr(tensor, self.method)):
            return found  # type: ignore[no-any-return]
        return found(*map_numbers(number, self.args), **map_numbers(number, self.kwargs))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Reduction:
    view: tuple[tuple[int, ...], tuple[int, ...], int]
    """The shape, strides and offset of the tensor that the steps start from."""
    steps: tuple[Step, ...]
    """They only select and rearrange elements."""
    last: Step
    follows_config: bool
    stays_in_launcher: bool = False
    """The tensor was gone when the function that launched the kernel returned."""

    def selected(self, memory: torch.Tensor, config: str) -> torch.Tensor:
        """`memory` is a whole storage, and `config` a canonical text."""
        tensor = memory.as_strided(*self.view)
        for step in self.steps:
            tensor = step.apply(tensor, config)
        return tensor

    def result(self, memory: torch.Tensor, config: str) -> torch.Tensor:
        return self.last.apply(self.selected(memory, config), config)


def map_numbers(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map(change, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {name: map_numbers(change, each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map_numbers(change, each) for each in value)
    return change(value)
