"""Fits the rules for untuned shapes to the shipped trials, and judges them on shapes that were left out of the fit.

A rule is a small decision tree, whose leaves hold the config that saves most time on their shapes. Each shape is judged
by a tree that saw no shape of the same sizes. A config that was never timed on a shape counts as no gain there. Only
rules that are clearly better than the kernel's plain default are written.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tiletune.core import ceilings, snapshots, spaces
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.spaces import fitted
from tiletune.core.spaces.fitted import Rule
from tiletune.core.values import Scalar, Shape, canonical

SMALLEST_LEAF = 2
# The gains are logarithms of ratios of times, summed over shapes.
GAIN_PER_SPLIT = 0.05
GAIN_PER_SHAPE = 0.02
WORTH_SHIPPING = 1.03


@dataclass(frozen=True, eq=False)
class Example:
    shape: Shape
    features: dict[str, Scalar]
    default_loss: float
    """The logarithm of the plain default's time over the winner's."""
    gains: dict[str, float]
    """Likewise the plain default's over that of each timed config that a rule could give, by its canonical text."""


class Verdict(NamedTuple):
    """Times over the winners', in the geometric mean and at worst."""

    default: float
    default_at_worst: float
    fitted: float
    fitted_at_worst: float
    slower_than_default: int
    """By over 5%."""
    never_timed: int


def examples_in(archive: snapshots.Archive) -> dict[tuple[KernelSpec, str | None], list[Example]]:
    """By kernel and architecture."""
    specs, found = {spec.name: spec for spec in archive.snapshot.kernels}, defaultdict(list)
    for history in archive.histories:
        kernel, samples = history.problem.kernel, defaultdict(list)
        winner = next((each for each in archive.snapshot.winners if each.problem == history.problem), None)
        if winner is None or kernel in ceilings.SHAPES:
            continue
        for trial in (each.trial for each in history.trials if each.trial.time_us):
            samples[canonical(trial.config)].append(trial.time_us)
        shape = specs[kernel].shape(history.problem.shape)
        times = {text: math.log(statistics.median(values)) for text, values in samples.items()}
        if (default := times.get(canonical(spaces.space_of(kernel).default(shape)))) is not None:
            gains = {
                text: default - time for text, time in times.items() if fitted.suits(kernel, json.loads(text), shape)
            }
            example = Example(shape, fitted.features(kernel, shape), default - times[canonical(winner.config)], gains)
            found[specs[kernel], history.problem.device.arch].append(example)
    return found


def fit(examples: Sequence[Example]) -> tuple[float, Rule]:
    """Grows a whole tree, and keeps the splits that pay for themselves. Returns its gain too."""
    leaf = _leaf(tuple(examples))
    best = max(_splits(examples), key=lambda split: _leaf(split[1])[0] + _leaf(split[2])[0], default=None)
    if best is None:
        return leaf
    (yes_gain, yes), (no_gain, no) = fit(best[1]), fit(best[2])
    gain = yes_gain + no_gain - GAIN_PER_SPLIT
    return (gain, best[0] | {"yes": yes, "no": no}) if gain > leaf[0] else leaf


@functools.cache
def _leaf(examples: tuple[Example, ...]) -> tuple[float, Rule]:
    totals: Counter[str] = Counter()
    for example in examples:
        totals.update(example.gains)
    gain, text = max(((gain, text) for text, gain in totals.items()), default=(0, ""))
    return (gain, {"config": json.loads(text)}) if gain > GAIN_PER_SHAPE * len(examples) else (0, {"config": None})


def _splits(examples: Sequence[Example]) -> Iterator[tuple[Rule, tuple[Example, ...], tuple[Example, ...]]]:
    for name in examples[0].features:
        values: list[Any] = sorted({each.features[name] for each in examples})
        tests: list[Rule] = [{"feature": name, "equals": value} for value in values]
        if not isinstance(values[0], str | bool):
            middles = (round(math.sqrt(low * high), 3) for low, high in itertools.pairwise(values))
            tests = [{"feature": name, "at_most": middle} for middle in middles]
        for test in tests:
            yes = tuple(each for each in examples if fitted.passes(test, each.features))
            if SMALLEST_LEAF <= len(yes) <= len(examples) - SMALLEST_LEAF:
                yield test, yes, tuple(each for each in examples if each not in yes)


def judge(spec: KernelSpec, examples: Sequence[Example]) -> Verdict:
    by_sizes = defaultdict(list)
    for example in examples:
        by_sizes[tuple(example.shape[axis.name] for axis in spec.axes if axis.ranged)].append(example)
    defaults, gains = [], []
    for sizes, left_out in by_sizes.items():
        others = [each for other, group in by_sizes.items() if other != sizes for each in group]
        rule = fit(others)[1] if others else {"config": None}
        for example in left_out:
            config = fitted.apply(rule, spec.name, example.shape)
            defaults.append(example.default_loss)
            gains.append(example.gains.get(canonical(config)) if config else 0.0)
    losses = [loss - (gain or 0) for loss, gain in zip(defaults, gains, strict=True)]
    ratios = (math.exp(summary(each)) for each in (defaults, losses) for summary in (statistics.fmean, max))
    return Verdict(*ratios, sum((gain or 0) < -math.log(1.05) for gain in gains), gains.count(None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=fitted.RULES_PATH, help="a file")
    output, rules = parser.parse_args().output, defaultdict(dict)
    print(
        "| kernel | shapes | plain default | at worst | fitted | at worst | slower than plain | never timed | shipped |"
    )
    print("|---" * 9 + "|")
    for (spec, arch), examples in sorted(
        examples_in(snapshots.shipped_archive()).items(), key=lambda item: item[0][0].name
    ):
        verdict = judge(spec, examples)
        if is_shipped := verdict.default / verdict.fitted >= WORTH_SHIPPING:
            dtypes = {shape["dtype"] for each in examples for shape in (each.shape, *spec.twins(each.shape))}
            rules[spec.name][arch] = {"dtypes": sorted(dtypes), "rule": fit(examples)[1]}
        figures = [f"{each:.2f}" if isinstance(each, float) else each for each in verdict]
        print(f"| {spec.name}, {arch}", len(examples), *figures, "yes |" if is_shipped else "no |", sep=" | ")
    output.write_text(json.dumps(rules, indent=1) + "\n")


if __name__ == "__main__":
    main()
