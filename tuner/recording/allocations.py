"""Marks the tensors that a recorded program gets from `torch.empty`. They often hold zeros, but only by chance."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tiletune.compat import tensors as internals

# By storage, which views share. An attribute of the tensor would end up in the program's checkpoints.
_marked: Any = WeakIdKeyDictionary()


def mark_empty_tensors() -> None:
    """It leaves their contents alone, so that the program computes what it would without the recorder."""
    for name in ("empty", "empty_like", "empty_strided"):
        internals.wrap_factory(name, mark)
    torch.Tensor.new_empty = internals.followed_by(torch.Tensor.new_empty, mark)  # type: ignore[method-assign]


def mark(tensor: Any) -> None:
    if type(tensor) is torch.Tensor and internals.has_storage(tensor):
        _marked[tensor.untyped_storage()] = True


def is_uninitialised(tensor: torch.Tensor) -> bool:
    """No operation of torch's has written to it. A Triton kernel may have."""
    return tensor.untyped_storage() in _marked and internals.is_unmodified(tensor)
