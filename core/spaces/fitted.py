"""Defaults that follow rules which `scripts/fit_defaults.py` has fitted to the shipped trials.

A rule estimates one config's time from the work that it makes of a shape. The fitted default has the least estimate.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping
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


class Estimates(NamedTuple):
    times: Mapping[str, float]
    """Microseconds by a config's canonical text. Infinite for one that cannot use TMA on the shape."""
    default: Config | None


_NONE = Estimates({}, None)


def estimates(kernel: str, shape: Shape, device: Device) -> Estimates:
    """Empty if there are no rules for this architecture and dtype. Callers share them, and must not change them."""
    if kernel not in MODELS or device.arch not in _fits().get(kernel, {}):
        return _NONE
    try:
        return _remembered(kernel, tuple(shape.items()), device.arch, device.multiprocessors)
    except (LookupError, TypeError):  # A service may know a revision of the kernel with other axes.
        return _NONE


@functools.lru_cache(maxsize=1024)
def _remembered(kernel: str, axes: tuple[Any, ...], arch: str, multiprocessors: int | None) -> Estimates:
    fit, shape = _fits()[kernel][arch], dict(axes)
    rules = fit["rules"].get(MODELS[kernel].kind(shape), ()) if shape["dtype"] in fit["dtypes"] else ()
    return apply((Rule(*each) for each in rules), kernel, shape, multiprocessors or fit["multiprocessors"])


def fitted_default(kernel: str, shape: Shape, device: Device) -> Config | None:
    config = estimates(kernel, shape, device).default
    return None if config is None else dict(config)


def baseline(kernel: str, shape: Shape, device: Device) -> Config:
    """For `Tunable.baseline`: a winner has to beat what would be launched without it."""
    return fitted_default(kernel, shape, device) or spaces.space_of(kernel).default(shape)


def apply(rules: Iterable[Rule], kernel: str, shape: Shape, multiprocessors: int) -> Estimates:
    model, times, usable = MODELS[kernel], {}, {}
    for config, resident, weights in rules:
        if spaces.allows(kernel, config, shape) and (work := model.work(config, shape)):
            costs, text = zip(weights, work.terms(multiprocessors, resident), strict=True), canonical(config)
            times[text] = sum((weight * term) ** POWER for weight, term in costs) ** (1 / POWER)
            if model.runs_as_timed(config, shape):
                usable[text] = config
            else:
                times[text] = math.inf
    return Estimates(times, usable[min(usable, key=times.__getitem__)] if usable else None)


@functools.cache
def _fits() -> dict[str, dict[str | None, Any]]:
    """By kernel and architecture."""
    return json.loads(RULES_PATH.read_bytes())  # type: ignore[no-any-return]
