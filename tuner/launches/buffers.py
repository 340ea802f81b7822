"""The memory that a launch's arguments point into. A kernel may write anywhere in it, whatever a tensor's shape."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tiletune.client.declaration import Tolerance
from tiletune.tuner.inputs import address
from tiletune.tuner.nests import leaves

Buffers = dict[str, torch.Tensor]

# Configs round differently. These leave room for that in a kernel that computes in its least precise argument's dtype.
_RTOL_BY_BYTES = {8: 1e-9, 4: 1e-4}
_RTOL_FLOAT16, _RTOL_COARSER = 4e-3, 2e-2
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_SAMPLED = 2**20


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


def tolerance_for(
    expected: torch.Tensor, before: torch.Tensor, others: Iterable[torch.Tensor], atol: float | None, rtol: float | None
) -> Tolerance:
    """Where none is given, `atol` scales with the values that were written, so that small results are checked too."""
    if not expected.is_floating_point():
        return Tolerance(0, 0)
    if rtol is None:
        coarsest = max(_rtol(each.dtype) for each in (expected, *others) if each.is_floating_point())
        rtol = max(coarsest, torch.finfo(expected.dtype).eps)
    if atol is None:
        written = bits(expected)[bits(expected) != bits(before)]
        sizes = written[:: len(written) // _MOST_SAMPLED + 1].view(expected.dtype).double().abs()
        sizes = sizes[sizes.isfinite() & (sizes > 0)]
        atol = rtol * float(sizes.median()) if len(sizes) else 0
    return Tolerance(atol, rtol)


def _rtol(dtype: torch.dtype) -> float:
    return _RTOL_FLOAT16 if dtype == torch.float16 else _RTOL_BY_BYTES.get(dtype.itemsize, _RTOL_COARSER)
