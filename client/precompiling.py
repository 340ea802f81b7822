"""Compiles served configs ahead of time, by launching each once on inputs of its own."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tiletune.client import runtime
from tiletune.client.device import gpu_count, is_capturing
from tiletune.client.kernel import Kernel
from tiletune.client.notices import warn
from tiletune.client.registry import find_kernel
from tiletune.compat.environment import require_libraries
from tiletune.core import grids
from tiletune.core.axes import Axis
from tiletune.core.errors import BadInput
from tiletune.core.values import Shape, canonical, describe

# Triton makes another binary for an integer that is 1, or a multiple of this.
_ALIGNMENT = 16


def precompile(kernel: str, **axes: object) -> int:
    """Compiles and loads what the current GPU will launch for these shapes.

    Args:
        kernel: The kernel's name, or a unique ending of it. A decorated kernel needs a workload.
        **axes: Each takes a value, or a list or range of them. If one without a default is left out, the shapes that
            were tuned for this GPU or a similar one, and agree with the others, supply it.

    Returns:
        How many shapes it launched.

    Raises:
        BadInput: The kernel or an axis is unknown, no shape is valid, or a CUDA graph is being captured.

    Example:
        `precompile("swiglu", rows=range(1, 4097), width=5760, dtype="bfloat16")`
    """
    require_libraries()
    import torch

    if is_capturing():
        raise BadInput("precompile cannot run while a graph is being captured; call it before")
    found, launched = find_kernel(kernel), 0
    shapes = _shapes(found, {name: _values(found.spec.axis(name), raw) for name, raw in axes.items()})
    if not shapes:
        warn(f"tiletune precompiles nothing, as no tuned shape of {kernel} matches; give all its axes")
    device = torch.device("cuda", torch.cuda.current_device()) if gpu_count() else torch.device("cpu")
    with torch.random.fork_rng([device] if gpu_count() else []), torch.no_grad():
        for shape in shapes:
            try:
                found.launch_example(shape, device)
                launched += 1
            except torch.OutOfMemoryError:
                warn(f"tiletune has no room to precompile {kernel} {describe(shape)}; its first launch compiles it")
    return launched


def _shapes(kernel: Kernel, given: Mapping[str, Sequence[Any]]) -> list[Shape]:
    spec, wanted = kernel.spec, [given]
    if any(axis.name not in given and axis.default is None for axis in spec.axes):
        wanted = [
            {axis.name: _taken_near(kernel, shape, axis) for axis in spec.axes} | dict(given)
            for shape in _tuned_like(kernel, given)
        ]
    shapes, mismatch = [], None
    for shape in {canonical(each): each for each in map(spec.shape, grids.shapes(wanted))}.values():
        try:
            shapes.append(kernel.parse_shape(shape))
        except BadInput as error:
            mismatch = error
    if mismatch and not shapes:
        raise mismatch
    return shapes


def _tuned_like(kernel: Kernel, given: Mapping[str, Sequence[Any]]) -> list[Shape]:
    """A size that is not bucketed belongs to a model, whose own tuned shapes are preferred to other models'."""
    axes, tuned = list(map(kernel.spec.axis, given)), runtime.tuned_shapes(kernel)

    def agreeing_on(names: Sequence[str]) -> list[Shape]:
        return [shape for shape in tuned if all(shape[name] in given[name] for name in names)]

    own = agreeing_on([axis.name for axis in axes if not axis.bucketed])
    return own or agreeing_on([axis.name for axis in axes if not axis.ranged])


def _values(axis: Axis, raw: object) -> list[Any]:
    values = raw if isinstance(raw, Iterable) and not isinstance(raw, str) else [raw]
    return _one_per_binary(axis, map(axis.parse, values))


def _one_per_binary(axis: Axis, values: Iterable[Any]) -> list[Any]:
    """Sizes of one bucket that hold the same power of two share a binary, and so do their products with others.

    The roundest size is kept too: a kernel may accept only whole blocks, or have a binary for whole tiles.
    """
    if not (axis.bucketed and axis.kind == "int"):
        return list(dict.fromkeys(values))
    kinds: dict[object, int] = {}
    for value in sorted(values, key=lambda size: (size & -size, size)):
        kinds.setdefault((axis.bucket(value), value == 1, min(value & -value, _ALIGNMENT)), value)
        kinds[axis.bucket(value), "roundest"] = value
    return sorted(set(kinds.values()))


def _taken_near(kernel: Kernel, shape: Shape, axis: Axis) -> list[Any]:
    """Sizes that the kernel refuses are left out before the axes combine, or they would count towards the limit."""
    taken = [shape[axis.name]]
    for value in _bucket_of(axis, shape[axis.name]):
        with contextlib.suppress(BadInput):
            taken.append(kernel.parse_shape({**shape, axis.name: value})[axis.name])
    return sorted(set(taken))


def _bucket_of(axis: Axis, value: Any) -> list[Any]:
    if not (axis.bucketed and axis.kind == "int") or axis.choices:
        return [value]
    # The tuned size is the one that the kernel is known to accept.
    return sorted({value, *_one_per_binary(axis, _near(axis, value))})


def _near(axis: Axis, value: int) -> Iterator[int]:
    beside = (value + step * axis.multiple_of for step in range(-_ALIGNMENT, _ALIGNMENT + 1))
    for other in (*beside, 1 << (value - 1).bit_length()):
        if 0 < other <= axis.maximum and other % axis.multiple_of == 0 and axis.bucket(other) == axis.bucket(value):
            yield other
