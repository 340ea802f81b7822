"""Copies of a launcher's inputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tiletune.tuner.checking.tensors import map_tensors, tensors


def copy_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Copies whole storages, so that strides, alignment and aliasing stay."""
    storages: dict[object, torch.UntypedStorage] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if address(tensor) not in storages:
            clone = tensor.untyped_storage().clone()
            # A kernel can read host memory only if it is pinned.
            storages[address(tensor)] = clone.pin_memory() if tensor.is_pinned() else clone
        storage = storages[address(tensor)]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return [map_tensors(copy, each) for each in inputs]


def address(tensor: torch.Tensor) -> object:
    """Equal for tensors that share a storage."""
    return tensor.device, tensor.untyped_storage().data_ptr()


def input_bytes(inputs: Sequence[Any]) -> int:
    return sum({address(each): each.untyped_storage().nbytes() for each in tensors(inputs)}.values())


def restore(copy: Sequence[Any], original: Sequence[Any], positions: Iterable[int]) -> None:
    for position in positions:
        for now, before in zip(tensors(copy[position]), tensors(original[position]), strict=True):
            _memory(now).copy_(_memory(before))


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(_memory(one), _memory(other))


def first_changed(copy: Sequence[Any], original: Sequence[Any], may_change: Sequence[int]) -> int | None:
    """The position of an input that changed although it may not."""
    writable = {address(each) for position in may_change for each in tensors(copy[position])}
    for position in range(len(original)):
        for now, before in zip(tensors(copy[position]), tensors(original[position]), strict=True):
            if address(now) not in writable and not same_bytes(now, before):
                return position
    return None


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    return tensor.new_empty(0, dtype=torch.uint8 if storage.nbytes() % 8 else torch.int64).set_(storage)
