"""A decorated kernel's configs and default are known only once a launch is at hand."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from tiletune.client.autotuning.kernel import AutotunedKernel
from tiletune.core.errors import BadInput, TiletuneError, Unfit
from tiletune.core.values import Config, Shape
from tiletune.tuner.checking.dissent import Dissent
from tiletune.tuner.measure.recipes import Recipe, code_of
from tiletune.tuner.measure.recorded_recipes import FromFile, FromRecording, FromWorkload
from tiletune.tuner.recording.entries import Recorded
from tiletune.tuner.shapes import unaligned_shape
from tiletune.tuner.sweep.prepare import Retest, Subject
from tiletune.tuner.sweep.tails import check_tails
from tiletune.tuner.sweep.witnesses import NewRunner, arbitrate

_MOST_ASKED_TO_WRITE = 32

Retests = Callable[[Sequence[Config]], list[Retest]]


def workload_subject(kernel: AutotunedKernel, shape: Shape, seed: int, new_runner: NewRunner) -> Subject:
    def on(axes: Shape, own_seed: int) -> FromWorkload:
        return FromWorkload(kernel.name, axes, "cold", code=code_of(kernel), seed=own_seed)

    def retests(convicted: Sequence[Config]) -> list[Retest]:
        try:
            return [_retest(on(twin, seed + 1), convicted, new_runner)]
        except TiletuneError as error:  # The launcher may insist on round sizes.
            if isinstance(error, Unfit):
                raise
            return [_retest(on(shape, seed + 1), convicted, new_runner)]

    twin = unaligned_shape(kernel, shape)
    return _subject(on(shape, seed), kernel.check_hash, retests, [twin], "on its workload's tensors", new_runner)


def recorded_subject(recorded: Recorded, new_runner: NewRunner) -> Subject:
    def retests(convicted: Sequence[Config]) -> list[Retest]:
        return [_retest(each, convicted, new_runner) for each in others]

    sees_uses = not recorded.is_provisional
    first, *others = (
        FromFile(recorded.name, shape, "cold", path=path, sees_uses=sees_uses) for shape, path in recorded.launches
    )
    inputs = f"on recorded tensors of about 2^{recorded.elements.bit_length() // 2 * 2} elements"
    subject = _subject(first, recorded.check_hash, retests, [each.shape for each in others], inputs, new_runner)
    tails = functools.partial(check_tails, first, recorded, new_runner)
    return dataclasses.replace(subject, is_provisional=recorded.is_provisional, check_tails=tails)


def _subject(
    first: FromRecording, check: str, retests: Retests, shapes: Sequence[Shape], inputs: str, new_runner: NewRunner
) -> Subject:
    runner = new_runner(first)
    searched, _ = runner.listed_configs()
    default = runner.first_launchable(searched)
    configs = [default, *(each for each in searched if each != default)]
    recipe: Recipe = dataclasses.replace(first, witness=default)
    if not new_runner(recipe).can_detect_errors() and not any(
        new_runner(each.recipe).can_detect_errors() for each in retests(())
    ):
        recipe = _with_witness_that_writes(recipe, configs, new_runner)
        if not new_runner(recipe).can_detect_errors():
            raise BadInput(
                f"{recipe} changes no tensor that is checked, or reads or writes only zeros and NaNs, so a wrong "
                "config would pass; launch it on real data"
            )
    return Subject(recipe, configs, lambda _: check, retests, shapes, inputs=inputs)


def _with_witness_that_writes(recipe: Recipe, configs: Sequence[Config], new_runner: NewRunner) -> Recipe:
    """A default that writes nothing may be at fault, rather than the launch's data."""
    if not (runner := new_runner(recipe)).is_idle():
        return recipe
    for config in (others := configs[1:_MOST_ASKED_TO_WRITE]):
        runner.submit(config)
    trials = [runner.next_trial(timed=False) for _ in others]
    dissents = [each for each in trials if isinstance(each, Dissent)]
    return arbitrate(recipe, dissents, others, new_runner).recipe if dissents else recipe


def _retest(recipe: FromRecording, convicted: Sequence[Config], new_runner: NewRunner) -> Retest:
    runner = new_runner(recipe)
    _, configs = runner.listed_configs()
    witness = runner.first_launchable(sorted(configs, key=convicted.__contains__))
    return Retest(dataclasses.replace(recipe, witness=witness), configs.__contains__)
