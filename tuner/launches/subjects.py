"""A decorated kernel's configs and default are known only once a launch is at hand."""

import dataclasses
import functools
from collections.abc import Callable

from tiletune.client.decorated.declaration import Decorated
from tiletune.core.errors import BadInput, TiletuneError, Unfit
from tiletune.core.values import Config, Shape
from tiletune.tuner.launches.entries import Recorded
from tiletune.tuner.launches.recipes import FromFile, FromWorkload
from tiletune.tuner.recipes import Recipe, code_of
from tiletune.tuner.runner import Runner
from tiletune.tuner.shapes import awkward_twin
from tiletune.tuner.subjects import Retest, Subject

NewRunner = Callable[[Recipe], Runner]


def workload_subject(kernel: Decorated, shape: Shape, seed: int, new_runner: NewRunner) -> Subject:
    def on(axes: Shape, own_seed: int) -> FromWorkload:
        return FromWorkload(kernel.name, axes, "cold", code_of(kernel), own_seed)

    def retests() -> list[Retest]:
        try:
            return [_retest(on(awkward_twin(kernel, shape), seed + 1), new_runner)]
        except TiletuneError as error:  # The launcher may insist on round sizes.
            if isinstance(error, Unfit):
                raise
            return [_retest(on(shape, seed + 1), new_runner)]

    return _subject(on(shape, seed), kernel.check_source, retests, "on its workload's tensors", new_runner)


def recorded_subject(recorded: Recorded, new_runner: NewRunner) -> Subject:
    first, *others = (FromFile(recorded.name, shape, "cold", path) for shape, path in recorded.launches)
    inputs = f"on recorded tensors of about 2^{recorded.elements.bit_length() // 2 * 2} elements"
    return _subject(
        first, recorded.check_source, lambda: [_retest(each, new_runner) for each in others], inputs, new_runner
    )


def _subject(
    first: FromFile | FromWorkload, check: str, retests: Callable[[], list[Retest]], inputs: str, new_runner: NewRunner
) -> Subject:
    (recipe, configs), others = _survey(first, new_runner), functools.cache(retests)
    if not new_runner(recipe).is_telling() and not any(new_runner(each.recipe).is_telling() for each in others()):
        raise BadInput(
            f"{recipe} changes no tensor that is checked, or reads or writes only zeros and NaNs, so a wrong config "
            "would pass; launch it on real data"
        )
    return Subject(recipe, configs, lambda _: check, others, inputs=inputs)


def _survey(recipe: FromFile | FromWorkload, new_runner: NewRunner) -> tuple[Recipe, list[Config]]:
    runner = new_runner(recipe)
    configs = runner.listed_configs()
    default = runner.first_launchable(configs)
    return dataclasses.replace(recipe, default=default), [default, *(each for each in configs if each != default)]


def _retest(recipe: FromFile | FromWorkload, new_runner: NewRunner) -> Retest:
    surveyed, configs = _survey(recipe, new_runner)
    return Retest(surveyed, configs.__contains__)
