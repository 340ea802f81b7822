"""Marks the tensors that a recorded program gets from `torch.empty`. They often hold zeros, but only by chance."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

# By storage, which views share. An attribute of the tensor would end up in the program's checkpoints.
_marked: Any = WeakIdKeyDictionary()


def mark_empty_tensors() -> None:
    """It leaves their contents alone, so that the program computes what it would without the recorder."""
    from torch.jit._builtins import _register_builtin
    from torch.utils._device import _device_constructors

    _device_constructors()  # It remembers the functions that a default device applies to, which must be the real ones.
    for name in ("empty", "empty_like", "empty_strided"):
        setattr(torch, name, wrapper := marking(getattr(torch, name)))
        _register_builtin(wrapper, f"aten::{name}")
    torch.Tensor.new_empty = marking(torch.Tensor.new_empty)  # type: ignore[method-assign]


def is_uninitialised(tensor: torch.Tensor) -> bool:
    """No operation of torch's has written to it. A Triton kernel may have."""
    return tensor.untyped_storage() in _marked and (tensor.is_inference() or tensor._version == 0)


def marking(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(allocate)
    def allocate_and_mark(*args: Any, **kwargs: Any) -> torch.Tensor:
        if type(tensor := allocate(*args, **kwargs)) is torch.Tensor and torch._C._has_storage(tensor):
            _marked[tensor.untyped_storage()] = True
        return tensor

    return allocate_and_mark
