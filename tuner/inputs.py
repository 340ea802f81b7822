"""Copies of a launcher's inputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch


def copy_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Copies whole storages, so that strides, alignment and aliasing stay. Anything but a tensor is shared."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        return tensor.new_empty(0).set_(
            storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return [copy(each) if isinstance(each, torch.Tensor) else each for each in inputs]


def input_bytes(inputs: Sequence[Any]) -> int:
    return sum(each.untyped_storage().nbytes() for each in inputs if isinstance(each, torch.Tensor))


def restore(copy: Sequence[Any], original: Sequence[Any], positions: Iterable[int]) -> None:
    for position in positions:
        if isinstance(original[position], torch.Tensor):
            _memory(copy[position]).copy_(_memory(original[position]))


def first_changed(copy: Sequence[Any], original: Sequence[Any], may_change: Sequence[int]) -> int | None:
    """The position of an input that changed although it may not."""
    writable = {_memory(copy[i]).data_ptr() for i in may_change if isinstance(copy[i], torch.Tensor)}
    for position, (now, before) in enumerate(zip(copy, original, strict=True)):
        watched = isinstance(now, torch.Tensor) and _memory(now).data_ptr() not in writable
        if watched and not torch.equal(_memory(now), _memory(before)):
            return position
    return None


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    return tensor.new_empty(0, dtype=torch.uint8 if storage.nbytes() % 8 else torch.int64).set_(storage)
