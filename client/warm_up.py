"""Compiles served configs ahead of time, by launching each once on inputs of its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tiletune.client import runtime
from tiletune.client.declaration import Tunable
from tiletune.client.notices import warn
from tiletune.client.probe import gpu_count, is_capturing
from tiletune.client.registry import find_kernel
from tiletune.core import grids
from tiletune.core.axes import Axis
from tiletune.core.errors import BadInput
from tiletune.core.values import Shape, canonical, describe

# Triton makes another binary for an integer that is 1, or a multiple of this.
_ALIGNMENT = 16


def precompile(kernel: str, **axes: object) -> int:
    """Compiles and loads what the current GPU will launch for these shapes. Returns how many shapes it launched.

    An axis takes a value, or a list or range of them. If one without a default is left out, the shapes that were
    tuned for this GPU or a similar one, and agree with the others, supply it.
    """
    import torch

    if is_capturing():
        raise BadInput("precompile cannot run while a graph is being captured; call it before")
    tunable, launched = find_kernel(kernel), 0
    shapes = _shapes(tunable, {name: _values(tunable.spec.axis(name), raw) for name, raw in axes.items()})
    if not shapes:
        warn(f"tiletune precompiles nothing, as no tuned shape of {kernel} matches; give all its axes")
    device = torch.device("cuda", torch.cuda.current_device()) if gpu_count() else torch.device("cpu")
    with torch.random.fork_rng([device] if gpu_count() else []), torch.no_grad():
        for shape in shapes:
            try:
                runtime.launch(tunable, shape, device, None, *tunable.make_inputs(shape, device))
                launched += 1
            except torch.OutOfMemoryError:
                warn(f"tiletune has no room to precompile {kernel} {describe(shape)}; its first launch compiles it")
    return launched


def _shapes(tunable: Tunable, given: Mapping[str, Sequence[Any]]) -> list[Shape]:
    spec, wanted = tunable.spec, [given]
    if any(axis.name not in given and axis.default is None for axis in spec.axes):
        fixed = [name for name in given if not spec.axis(name).ranged]
        tuned = (shape for shape in runtime.tuned_shapes(tunable) if all(shape[name] in given[name] for name in fixed))
        wanted = [
            {axis.name: _bucket_of(axis, shape[axis.name]) for axis in spec.axes} | dict(given) for shape in tuned
        ]
    shapes, mismatch = [], None
    for shape in {canonical(each): each for each in map(spec.shape, grids.expand(wanted))}.values():
        try:
            tunable.check_shape(shape)
            shapes.append(shape)
        except ValueError as error:
            mismatch = error
    if mismatch and not shapes:
        raise BadInput(f"bad shape for kernel {spec.name!r}: {mismatch}") from mismatch
    return shapes


def _values(axis: Axis, raw: object) -> list[Any]:
    values = raw if isinstance(raw, Iterable) and not isinstance(raw, str) else [raw]
    return _one_per_binary(axis, map(axis.parse, values))


def _one_per_binary(axis: Axis, values: Iterable[Any]) -> list[Any]:
    """Sizes of one bucket that hold the same power of two share a binary, and so do their products with others."""
    if not (axis.bucketed and axis.kind == "int"):
        return list(dict.fromkeys(values))
    kinds: dict[object, int] = {}
    for value in sorted(values):
        kinds.setdefault((axis.bucket(value), value == 1, min(value & -value, _ALIGNMENT)), value)
    return list(kinds.values())


def _bucket_of(axis: Axis, value: Any) -> list[Any]:
    if not (axis.bucketed and axis.kind == "int") or axis.choices:
        return [value]
    return _one_per_binary(axis, _near(axis, value))


def _near(axis: Axis, value: int) -> Iterator[int]:
    for step in range(-_ALIGNMENT, _ALIGNMENT + 1):
        other = value + step * axis.multiple_of
        if 0 < other <= axis.maximum and axis.bucket(other) == axis.bucket(value):
            yield other
