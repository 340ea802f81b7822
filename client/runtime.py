"""Launches declared kernels with their served configs. A launch never measures or synchronises."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tiletune.client import hooks
from tiletune.client.choices import Choice, Choices
from tiletune.client.device import index_reader, probe
from tiletune.client.explanation import Explanation, explanation_of
from tiletune.client.kernel import Kernel
from tiletune.client.notices import log, warn
from tiletune.client.registry import find_kernel, tunables
from tiletune.client.tunable import Tunable
from tiletune.client.winners import miss_reporter
from tiletune.client.winners.refresh import RefreshThread
from tiletune.compat.errors import is_refusal
from tiletune.core.devices import Device
from tiletune.core.errors import BadInput
from tiletune.core.lookup.index import Answer, Match
from tiletune.core.values import Config, Shape, describe

if TYPE_CHECKING:
    import torch

SHORTEST_PERIOD_SECONDS = 0.1
LONGEST_PERIOD_SECONDS = 86400 * 365

settled = Choices()
_ticker: RefreshThread | None = None
_new, _set = object.__new__, object.__setattr__


def refresh(every: float | None = None) -> None:
    """Makes later launches load the winners again. Captured graphs keep their configs.

    With `every`, a background thread also reloads them each time that many seconds have passed. 0 stops it.
    """
    global settled, _ticker
    if every is not None:
        if every and not SHORTEST_PERIOD_SECONDS <= every <= LONGEST_PERIOD_SECONDS:
            raise BadInput(f"`every` must be 0, or seconds from {SHORTEST_PERIOD_SECONDS} to a year, not {every}")
        if _ticker is not None:
            _ticker.stop()
        _ticker = RefreshThread(every, _reload) if every else None
    settled = Choices()
    miss_reporter.forget()


def resolve(kernel: str, **axes: object) -> Answer:
    """The config that this process launches for a shape on the current device, and where it comes from."""
    choices = settled
    try:
        answer = choices.hits[tunables[kernel], choices.current_gpu and choices.current_gpu(), *axes, *axes.values()]
    except (KeyError, TypeError):  # A value that cannot be hashed takes the slow way.
        answer = None
    if answer is None:
        tunable, choices.current_gpu = find_kernel(kernel), index_reader()
        key = tunable, choices.current_gpu and choices.current_gpu(), *axes, *axes.values()
        answer = _settle(choices, key, tunable, tunable.spec.shape(axes), probe())
    # The caller may change the config, so it gets a copy. `dataclasses.replace` would take microseconds.
    fields = answer.__dict__.copy()
    fields["config"], twin = fields["config"].copy(), _new(Answer)
    _set(twin, "__dict__", fields)
    return twin


def explain(kernel: str, **axes: object) -> Explanation:
    """What `resolve` gives, from which source, and why better candidates were skipped. It reports no miss."""
    tunable = find_kernel(kernel)
    shape = tunable.spec.shape(axes)
    return explanation_of(tunable.spec, shape, settled.choose(tunable, shape, probe(), reports=False))


def tuned_shapes(tunable: Kernel) -> list[Shape]:
    """Those with a winner on the current device's model, or on one that it can borrow from."""
    device = probe()
    problems = (winner.problem for winner in settled.library.shelf(device).winners(tunable.spec))
    usable = (each for each in problems if device.is_same_model(each.device) or device.is_similar(each.device))
    return [tunable.spec.shape(problem.shape) for problem in usable]


def launch(tunable: Tunable, shape: Shape, device: "torch.device", config: Config | None, *inputs: Any) -> Any:
    """Runs `tunable.launch` with `config` if there is one, else with the best config that Triton accepts."""
    if config is not None:
        if not tunable.allows(config, shape):
            raise BadInput(
                f"{config} is not a config of {tunable.name} for {describe(shape)}; `tiletune kernels` lists the space"
            )
        return tunable.launch(config, *inputs)
    choices, key = settled, (tunable, device.index, *shape.values())
    answer = choices.hits.get(key) or _settle(choices, key, tunable, shape, probe(device.index))
    while True:
        try:
            return tunable.launch(answer.config, *inputs)
        except Exception as error:
            given_up = [tunable.default(shape), *choices.refused(tunable, shape, probe(device.index))]
            if not is_refusal(error) or (answer.match is Match.DEFAULT and answer.config in given_up):
                raise
            warn(f"tiletune skips {answer.config} for {tunable.name}: {error}")
            choices.refuse(tunable, shape, probe(device.index), answer.config, str(error))
        answer = _settle(choices, key, tunable, shape, probe(device.index))


def choose(
    choices: Choices, tunable: Kernel, shape: Shape, device: Device, survivors: Sequence[Config] | None = None
) -> Choice:
    choice = choices.choose(tunable, shape, device, survivors=survivors)
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s", explanation_of(tunable.spec, shape, choice))
    if ticker := _ticker:
        ticker.ensure_running()
    return choice


def _settle(choices: Choices, key: tuple[Any, ...], tunable: Kernel, shape: Shape, device: Device) -> Answer:
    if hooks.observer is not None and isinstance(tunable, Tunable):
        hooks.observer.settled(tunable, shape)
    answer = choose(choices, tunable, shape, device).answer
    choices.remember(key, answer)
    return answer


def _reload() -> None:
    global settled
    old = settled
    if (library := old.library.reloaded()) and settled is old:
        settled = Choices(library, old)


if hasattr(os, "register_at_fork"):
    # A child's first launch then takes the slow way, which starts a refreshing thread of its own.
    os.register_at_fork(after_in_child=lambda: settled.forget())
