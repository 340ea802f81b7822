"""All that a sweep needs to know of a kernel on one shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tiletune.client.tunable import Tunable
from tiletune.core.records import Trial
from tiletune.core.values import Config, Shape
from tiletune.tuner.measure.recipes import FromDeclaration, Recipe, code_of
from tiletune.tuner.shapes import calling_declaration, unaligned_shape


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
    retests: Callable[[Sequence[Config]], Sequence[Retest]]
    """It is given the configs that are known to be wrong, which cannot be witnesses."""
    other_shapes: Sequence[Shape]
    """Those that the retests may have."""
    traffic: Callable[[], tuple[float | None, float | None]] = lambda: (None, None)
    """Bytes and FLOPs."""
    inputs: str | None = None
    """Their size, where the shape does not settle them. Only trials on inputs of that size are reused."""
    is_provisional: bool = False
    """More evidence is to come, so a config that differs from the witness is left out and not blamed."""
    check_tails: Callable[[Sequence[Config], Sequence[Config]], Sequence[tuple[Shape, Trial]]] = lambda *_: ()
    """Where all the inputs have round sizes: how some configs fail on an odd size that is made up.

    It is given those configs, and the ones that are known to be wrong.
    """


def declared_subject(tunable: Tunable, shape: Shape, seed: int) -> Subject:
    def check_of(checked: Shape) -> str:
        with calling_declaration(tunable):
            return tunable.check_of(checked)

    def applies_to(config: Config) -> bool:
        with calling_declaration(tunable):
            return tunable.allows(config, twin)

    twin = unaligned_shape(tunable, shape)
    retest = Retest(FromDeclaration(tunable.name, twin, tunable.cache, code_of(tunable), seed + 1), applies_to)
    with calling_declaration(tunable):
        configs = tunable.configs(shape)
    recipe = FromDeclaration(tunable.name, shape, tunable.cache, code_of(tunable), seed)
    return Subject(
        recipe, configs, check_of, lambda _: [retest], [twin], lambda: (tunable.bytes(shape), tunable.flops(shape))
    )
