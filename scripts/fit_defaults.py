"""Fits the rules for untuned shapes to the shipped trials, and judges them on shapes that were left out of the fit.

Each config that was timed on enough shapes gets weights for the terms of its work, by non-negative least squares on
the relative error. Each shape is judged by rules that saw no shape of the same sizes. A config that was never timed on
a shape counts with the plain default's time there.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from tiletune.core import ceilings, snapshots, spaces
from tiletune.core.devices import Device
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.spaces import fitted
from tiletune.core.spaces.fitted import POWER, Rule
from tiletune.core.spaces.work import MODELS
from tiletune.core.values import Shape, canonical

# Of the shapes of a kind. A config that was tried only where it had won before would look too good.
FEWEST_SHAPES, LEAST_SHARE = 5, 0.4
REGISTERS, REGISTERS_BESIDE_SUMS = 65536, 40
SHARED_MEMORY_SET_ASIDE = 1024


class Example(NamedTuple):
    shape: Shape
    times: dict[str, float]
    """By a config's canonical text, from the search."""
    shared_memory: dict[str, int]


def examples_in(archive: snapshots.Archive) -> dict[tuple[KernelSpec, Device], list[Example]]:
    """By kernel and architecture, which a device stands for. Each shape's come from the device that has most trials."""
    specs, devices, found = {spec.name: spec for spec in archive.snapshot.kernels}, {}, defaultdict(dict)
    won = [winner.problem for winner in archive.snapshot.winners]
    for history in sorted(archive.histories, key=lambda each: each.problem.device.name):
        spec, device = specs[history.problem.kernel], history.problem.device
        trials, shape = [each.trial for each in history.trials if not each.finals], spec.shape(history.problem.shape)
        passed = {canonical(trial.config): trial for trial in trials if trial.time_us}
        if spec.name in ceilings.SHAPES or history.problem not in won:
            continue
        by_shape, text = found[spec, devices.setdefault(device.arch, device)], canonical(shape)
        has_most = text not in by_shape or len(passed) > len(by_shape[text].times)
        if has_most and canonical(spaces.space_of(spec.name).default(shape)) in passed:
            times = {config: trial.time_us for config, trial in passed.items()}
            by_shape[text] = Example(shape, times, {config: trial.shared_memory for config, trial in passed.items()})
    return {key: [*found[key].values()] for key in sorted(found, key=lambda key: (key[0].name, key[1].arch))}


def fit(kernel: str, device: Device, examples: Sequence[Example]) -> list[Rule]:
    """The examples are of one kind."""
    rules = []
    for text in sorted({text for each in examples for text in each.times}):
        config = json.loads(text)
        timed = [
            (each, work)
            for each in examples
            if text in each.times and (work := MODELS[kernel].work(config, each.shape))
        ]
        if len(timed) >= max(FEWEST_SHAPES, LEAST_SHARE * len(examples)):
            by_memory = device.shared_memory // (
                max(each.shared_memory[text] for each, _ in timed) + SHARED_MEMORY_SET_ASIDE
            )
            by_registers = REGISTERS // (32 * config["num_warps"] * REGISTERS_BESIDE_SUMS + timed[0][1].tile_size)
            resident = 1 if "SPECIALISE" in config else max(1, min(by_memory, by_registers))
            terms = np.array(
                [np.divide(work.terms(device.multiprocessors, resident), each.times[text]) for each, work in timed]
            )
            weights = nnls(terms**POWER, np.ones(len(terms)))[0] ** (1 / POWER)
            rules.append(Rule(config, resident, [float(f"{weight:.3g}") for weight in weights]))
    return rules


def by_kind(kernel: str, examples: Sequence[Example]) -> dict[str, list[Example]]:
    kinds = defaultdict(list)
    for example in examples:
        kinds[MODELS[kernel].kind(example.shape)].append(example)
    return dict(sorted(kinds.items()))


def judge(spec: KernelSpec, device: Device, examples: Sequence[Example]) -> list[object]:
    """Times over the fastest config's, in the geometric mean and at worst, and two counts."""

    def sizes(example: Example) -> list[object]:
        return [example.shape[axis.name] for axis in spec.axes if axis.ranged]

    def plain(example: Example) -> float:
        return example.times[canonical(spaces.space_of(spec.name).default(example.shape))]

    def summary(times: Sequence[tuple[Example, float]]) -> list[str]:
        losses = [time / min(example.times.values()) for example, time in times]
        return [f"{statistics.geometric_mean(losses):.2f}", f"{max(losses):.2f}"]

    figures = [len(examples), *summary([(each, plain(each)) for each in examples])]
    if spec.name not in MODELS:
        return [*figures, "", "", "", ""]
    chosen, never_timed = [], 0
    for alike in by_kind(spec.name, examples).values():
        for example in alike:
            rules = fit(spec.name, device, [each for each in alike if sizes(each) != sizes(example)])
            config = fitted.apply(rules, spec.name, example.shape, device.multiprocessors).default
            chosen.append((example, example.times.get(canonical(config), plain(example)) if config else plain(example)))
            never_timed += config is not None and canonical(config) not in example.times
    return [*figures, *summary(chosen), sum(time > 1.05 * plain(example) for example, time in chosen), never_timed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=fitted.RULES_PATH, help="a file")
    output, fits = parser.parse_args().output, defaultdict(dict)
    print("| kernel | shapes | plain default | at worst | fitted | at worst | slower than plain | never timed |")
    print("|---" * 8 + "|")
    for (spec, device), examples in examples_in(snapshots.shipped_archive()).items():
        print(f"| {spec.name}, {device.arch}", *judge(spec, device, examples), sep=" | ", end=" |\n")
        if spec.name in MODELS:
            fits[spec.name][device.arch] = {
                "dtypes": sorted(
                    {shape["dtype"] for each in examples for shape in (each.shape, *spec.twins(each.shape))}
                ),
                "multiprocessors": device.multiprocessors,
                "rules": {kind: fit(spec.name, device, alike) for kind, alike in by_kind(spec.name, examples).items()},
            }
    output.write_text(json.dumps(fits).replace(" [{", "[{").replace("[{", "\n[{") + "\n")


if __name__ == "__main__":
    main()
