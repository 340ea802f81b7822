"""Gives a program a served config by name, and launches a `Tunable`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tiletune.client import resolver
from tiletune.client.device import index_reader, probe
from tiletune.client.explanation import Explanation, explanation_of
from tiletune.client.kernel import Kernel
from tiletune.client.registry import find_kernel, kernels
from tiletune.client.tunable import Tunable
from tiletune.client.winners.launch_counter import counted
from tiletune.compat.errors import is_refusal
from tiletune.core.errors import BadInput
from tiletune.core.lookup.index import Answer
from tiletune.core.values import Config, Shape, describe

if TYPE_CHECKING:
    import torch

_new, _set_fields = object.__new__, vars(Answer)["__dict__"].__set__


def resolve(kernel: str, **axes: object) -> Answer:
    """Gives the config that this process launches for a shape on the current device.

    Anything but an exact winner is reported to the service as a miss.

    Args:
        kernel: The kernel's name, or a unique ending of it.
        **axes: The shape. An axis with a default may be left out.

    Returns:
        The config, which the caller may change, and where it comes from.

    Raises:
        TiletuneError: The kernel or the shape is unknown, or every config is known to be wrong for it, or it has
            no winner and `TILETUNE_ON_MISS` is `error`.

    Example:
        `resolve("swiglu", rows=128, width=5760, dtype="bfloat16").config`
    """
    current = resolver.current_resolver
    try:
        gpu = current.current_gpu and current.current_gpu()
        answer, count = current.hits[kernels[kernel], gpu, *axes, *axes.values()]
        count[0] += 1
    except (KeyError, TypeError):  # A value that cannot be hashed takes the slow way.
        answer = None
    if answer is None:
        found, current.current_gpu = find_kernel(kernel), index_reader()
        key = found, current.current_gpu and current.current_gpu(), *axes, *axes.values()
        found.note_lookup(shape := found.spec.shape(axes))
        answer = (first := next(current.candidates(found, shape, probe()))).answer
        if not first.is_stopgap:
            resolver.remember(current.hits, key, (answer, counted(current.loader.url, first, shape)))
    # The caller may change the config, so it gets a copy. `dataclasses.replace` would take microseconds.
    fields = answer.__dict__.copy()
    fields["config"], twin = fields["config"].copy(), _new(Answer)
    _set_fields(twin, fields)
    return twin


def explain(kernel: str, **axes: object) -> Explanation:
    """Says what `resolve` gives, from which source, and why better winners were skipped. It reports no miss.

    It takes the arguments of `resolve`, and raises its errors.

    Example:
        `print(explain("swiglu", rows=128, width=5760, dtype="bfloat16"))`
    """
    found = find_kernel(kernel)
    shape = found.spec.shape(axes)
    first = next(resolver.current_resolver.candidates(found, shape, probe(), reports=False))
    return explanation_of(found.spec, shape, first)


def tuned_shapes(kernel: Kernel) -> list[Shape]:
    """Those with a winner on the current device's model, or on one that it can borrow from."""
    device = probe()
    problems = (winner.problem for winner in resolver.current_resolver.loader.load(device).winners(kernel.spec))
    usable = (each for each in problems if device.is_same_model(each.device) or device.is_similar(each.device))
    return [kernel.spec.shape(problem.shape) for problem in usable]


def launch(
    tunable: Tunable,
    shape: Shape,
    device: "torch.device",
    config: Config | None,
    *inputs: Any,
    launcher: Callable[..., Any] | None = None,
) -> Any:
    """Runs `tunable.launch` with `config` if there is one, else with the best config that Triton accepts.

    After a refusal the whole launcher runs again, so it may write to its inputs only in its last kernel.
    `launcher` is called in place of `tunable.launch`, and must launch the same.
    """
    launcher = launcher or tunable.launch
    if config is not None:
        if not tunable.allows(config, shape):
            raise BadInput(
                f"{config} is not a config of {tunable.name} for {describe(shape)}; `tiletune kernels` lists the space"
            )
        return launcher(config, *inputs)
    key = (tunable, device.index, *shape.values())
    if (hit := resolver.current_resolver.hits.get(key)) is not None:
        answer, count = hit
        count[0] += 1
        try:
            return launcher(answer.config, *inputs)
        except Exception as error:  # Inputs that the shape does not describe can call for another binary.
            if not is_refusal(error):
                raise
    return _launch_first(key, tunable, shape, device.index, launcher, inputs)


def _launch_first(
    key: tuple[Any, ...], tunable: Tunable, shape: Shape, gpu: int | None, launcher: Callable[..., Any], inputs: Any
) -> Any:
    current = resolver.current_resolver
    tunable.note_lookup(shape)
    launched, result = current.launch_first(
        current.candidates(tunable, shape, probe(gpu)),
        lambda candidate: functools.partial(launcher, candidate.config, *inputs),
    )
    if not launched.is_stopgap:
        resolver.remember(current.hits, key, (launched.answer, counted(current.loader.url, launched, shape)))
    return result
