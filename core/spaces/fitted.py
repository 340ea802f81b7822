"""Defaults that follow rules which `scripts/fit_defaults.py` has fitted to the shipped trials.

A rule estimates one config's time from the work that it makes of a shape. The fitted default has the least estimate.
"""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tiletune.core import spaces
from tiletune.core.devices import Device
from tiletune.core.spaces.work import MODELS
from tiletune.core.values import Config, Shape, canonical

RULES_PATH = Path(__file__).parent.with_name("fitted_defaults.json")
# Costs overlap in part, so they combine as something between their sum and the largest of them.
POWER = 1.5


class Rule(NamedTuple):
    config: Config
    resident: int
    """The programs that fit in a multiprocessor."""
    weights: list[float]
    """The microseconds for each of `Work.terms`."""


def estimates(kernel: str, shape: Shape, device: Device) -> dict[str, float]:
    """Microseconds by a config's canonical text. Empty if there are no rules for this architecture and dtype."""
    if kernel not in MODELS or (fit := _fits().get(kernel, {}).get(device.arch)) is None:
        return {}
    try:
        rules = fit["rules"].get(MODELS[kernel].kind(shape), ()) if shape["dtype"] in fit["dtypes"] else ()
        multiprocessors = device.multiprocessors or fit["multiprocessors"]
        return apply((Rule(*each) for each in rules), kernel, shape, multiprocessors)
    except (LookupError, TypeError):  # A service may know a revision of the kernel with other axes.
        return {}


def fitted_default(kernel: str, shape: Shape, device: Device) -> Config | None:
    return least(estimates(kernel, shape, device))


def baseline(kernel: str, shape: Shape, device: Device) -> Config:
    """For `Tunable.baseline`: a winner has to beat what would be launched without it."""
    return fitted_default(kernel, shape, device) or spaces.space_of(kernel).default(shape)


def apply(rules: Iterable[Rule], kernel: str, shape: Shape, multiprocessors: int) -> dict[str, float]:
    times = {}
    for config, resident, weights in rules:
        if spaces.allows(kernel, config, shape) and (work := MODELS[kernel].work(config, shape)):
            costs = zip(weights, work.terms(multiprocessors, resident), strict=True)
            times[canonical(config)] = sum((weight * term) ** POWER for weight, term in costs) ** (1 / POWER)
    return times


def least(times: dict[str, float]) -> Config | None:
    return json.loads(min(times, key=times.__getitem__)) if times else None


@functools.cache
def _fits() -> dict[str, dict[str | None, Any]]:
    """By kernel and architecture."""
    return json.loads(RULES_PATH.read_bytes())  # type: ignore[no-any-return]
