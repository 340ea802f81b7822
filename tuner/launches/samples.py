"""Which of a bucket's launches are recorded. The first ones are often a warm-up, on toy sizes or on zeros."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tiletune.client.decorated.launch import Launch
from tiletune.client.decorated.space import as_scalar
from tiletune.tuner.launches.entries import MOST_LAUNCHES_PER_BUCKET

# Triton specialises on multiples of 16, and masks matter for sizes that a tile does not divide.
_ALIGNMENT, _WIDE_TILE = 16, 256
_SAMPLED_PER_DIMENSION = 61


class Sample(NamedTuple):
    kind: Hashable
    elements: int
    varied: frozenset[int]
    """The positions, among its tensors, of those that hold real data."""


def worth_recording(launch: Launch, recorded: Sequence[Sample]) -> Sample | None:
    """It is if it is of a new kind, or larger, or has real data that each launch like it lacked."""
    from tiletune.tuner.nests import tensors

    passed = tensors(launch.arguments)
    elements = sum(each.numel() for each in passed)
    kind = _kind(launch), elements.bit_length()
    rivals = [each for each in recorded if each.kind == kind]
    is_full = len({each.kind for each in recorded}) >= MOST_LAUNCHES_PER_BUCKET
    if not rivals and is_full and elements < 2 * max(each.elements for each in recorded):
        rivals = list(recorded)
    # By position, not by count: an output's old contents must not pass for an input's data.
    positions, is_varied = frozenset(range(len(passed))), functools.cache(lambda index: _is_varied(passed[index]))
    if all(any(map(is_varied, positions - each.varied)) for each in rivals):
        return Sample(kind, elements, frozenset(filter(is_varied, positions)))
    return None


def _kind(launch: Launch) -> Hashable:
    """Launches of one bucket that differ in this may take other paths through the kernel."""
    kernel = launch.kernel
    sizes = (launch.shape[axis.name] for axis in kernel.spec.axes if axis.ranged)
    constants = (value for name, value in launch.arguments.items() if name not in kernel.variables)
    return (
        *(min(size & -size, _WIDE_TILE) for size in sizes),
        *map(as_scalar, constants),
        *(_specialisation(launch.arguments.get(name)) for name in kernel.variables),
    )


def _is_varied(tensor: Any) -> bool:
    """Judged by a few elements, as it may be asked on every launch. A lone element counts if it is not zero."""
    sample = tensor.detach()
    for _ in range(sample.dim()):
        sample = sample[:: len(sample) // _SAMPLED_PER_DIMENSION + 1].movedim(0, -1)
    values = sample.float().nan_to_num(0, 0, 0)
    return bool(values.min() != values.max() if values.numel() > 1 else values.any())


def _specialisation(value: Any) -> Hashable:
    if hasattr(value, "data_ptr"):
        return value.data_ptr() % _ALIGNMENT == 0  # type: ignore[no-any-return]
    return (value == 1, value % _ALIGNMENT == 0) if isinstance(value, int) else None
