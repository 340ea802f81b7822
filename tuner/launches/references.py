"""Reads what a decorated kernel's `reference` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tiletune.core.errors import BadInput
from tiletune.tuner.inputs import address
from tiletune.tuner.nests import tensors


def deliver(result: Any, arguments: Mapping[str, Any], outputs: Sequence[str]) -> list[str] | None:
    """Copies the result into `arguments`. Returns their names, or None if it wrote to them itself."""
    if result is None or (isinstance(result, torch.Tensor) and address(result) in map(address, tensors(arguments))):
        return None
    if isinstance(result, torch.Tensor):
        if len(outputs) != 1:
            raise BadInput(f"the kernel writes to {len(outputs)} arguments, so its reference must return a dict")
        result = {outputs[0]: result}
    if not isinstance(result, Mapping):
        raise BadInput(f"a reference must return a dict of tensors, a tensor or None, not {result!r:.60}")
    # All are cloned first, as one may be a view of another's target.
    values = {name: _shaped_like(name, given, tensors(arguments.get(name))) for name, given in result.items()}
    for name, value in values.items():
        tensors(arguments[name])[0].copy_(value)
    return list(values)


def _shaped_like(name: str, value: Any, targets: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(targets) != 1 or not isinstance(value, torch.Tensor):
        raise BadInput(f"the reference's {name!r} must be a tensor, and the name of a tensor argument")
    if value.numel() != targets[0].numel():
        shapes = f"{tuple(value.shape)}, but the argument {tuple(targets[0].shape)}"
        raise BadInput(f"the reference's {name!r} has the shape {shapes}")
    return value.reshape(targets[0].shape).clone()
