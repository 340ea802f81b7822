"""The memory that a launch's arguments point into. A kernel may write anywhere in it, whatever a tensor's shape."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from tiletune.tuner.checking.copies import address
from tiletune.tuner.checking.tensors import leaves

Buffers = dict[str, torch.Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def buffers(arguments: Mapping[str, Any]) -> Buffers:
    """Each storage as a flat tensor, under its first argument's name. One with two dtypes stays in parts."""
    users: dict[object, Buffers] = defaultdict(dict)
    for name, value in arguments.items():
        for path, leaf in leaves(value, name).items():
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage().nbytes():
                users[address(leaf)][path] = leaf
    found: Buffers = {}
    for views in users.values():
        path, first = next(iter(views.items()))
        is_uniform = all(each.dtype == first.dtype for each in views.values())
        found |= {path: first.new_empty(0).set_(first.untyped_storage())} if is_uniform else views
    return found


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which compare NaNs, and have every operation that fp8 lacks."""
    return tensor.view(_INTEGERS[tensor.element_size()])
