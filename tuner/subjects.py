"""All that a sweep needs to know of a kernel on one shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tiletune.client.declaration import Tunable
from tiletune.core.values import Config, Shape
from tiletune.tuner.recipes import FromDeclaration, Recipe, code_of
from tiletune.tuner.shapes import awkward_twin, calling_declaration


class Retest(NamedTuple):
    """Other inputs that the winner would serve."""

    recipe: Recipe
    applies_to: Callable[[Config], bool]


@dataclass(frozen=True)
class Subject:
    recipe: Recipe
    configs: Sequence[Config]
    """The default first."""
    check_of: Callable[[Shape], str]
    """A hash that changes when what judges a config on that shape does."""
    retests: Callable[[], Sequence[Retest]]
    traffic: Callable[[], tuple[float | None, float | None]] = lambda: (None, None)
    """Bytes and FLOPs."""
    inputs: str | None = None
    """Their size, where the shape does not settle them. Only trials on inputs of that size are reused."""


def declared_subject(tunable: Tunable, shape: Shape, seed: int) -> Subject:
    def check_of(checked: Shape) -> str:
        with calling_declaration(tunable):
            atol, rtol = tunable.tolerance(checked)
        return f"{tunable.check_source}/{atol:g}/{rtol:g}/{list(tunable.mutates)}"

    def retests() -> list[Retest]:
        twin = awkward_twin(tunable, shape)

        def applies_to(config: Config) -> bool:
            with calling_declaration(tunable):
                return tunable.allows(config, twin)

        return [Retest(FromDeclaration(tunable.name, twin, tunable.cache, code_of(tunable), seed + 1), applies_to)]

    with calling_declaration(tunable):
        configs = tunable.configs(shape)
    recipe = FromDeclaration(tunable.name, shape, tunable.cache, code_of(tunable), seed)
    return Subject(recipe, configs, check_of, retests, lambda: (tunable.bytes(shape), tunable.flops(shape)))
