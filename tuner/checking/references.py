"""Reads what a decorated kernel's `reference` and its functions in `compare` return."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tiletune.client.autotuning.space import config_of
from tiletune.core.errors import BadInput
from tiletune.tuner.checking.copies import address
from tiletune.tuner.checking.tensors import tensors


def deliver(result: Any, arguments: Mapping[str, Any], outputs: Sequence[str], has_written: bool) -> list[str] | None:
    """Copies the result into `arguments`. Returns their names, or None if it wrote to them itself."""
    is_view = isinstance(result, torch.Tensor) and address(result) in map(address, tensors(arguments))
    if (result is None or is_view) and (has_written or not outputs):
        return None
    if result is None or (isinstance(result, Mapping) and not result):
        raise BadInput("the reference gives no result; return the expected tensor, or write it to the argument")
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


def apply_compare(
    name: str, function: Callable[..., Any], output: torch.Tensor, parameters: Mapping[str, Any]
) -> torch.Tensor:
    """`parameters` are those of the config that wrote the output."""
    given = {"config": config_of(parameters)} if _asks_for_config(function) else {}
    try:
        return torch.as_tensor(function(output.clone(), **given))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ValueError(f"`compare` must make one tensor of {name}, but: {error}") from error


def _asks_for_config(function: Callable[..., Any]) -> bool:
    try:
        return "config" in inspect.signature(function).parameters
    except ValueError:  # torch's own functions have no signature.
        return False


def _shaped_like(name: str, value: Any, targets: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(targets) != 1 or not isinstance(value, torch.Tensor):
        raise BadInput(f"the reference's {name!r} must be a tensor, and the name of a tensor argument")
    if value.numel() != targets[0].numel():
        shapes = f"{tuple(value.shape)}, but the argument {tuple(targets[0].shape)}"
        raise BadInput(f"the reference's {name!r} has the shape {shapes}")
    return value.reshape(targets[0].shape).clone()
