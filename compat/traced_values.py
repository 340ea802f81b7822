"""Reads the tensors and sizes that torch is tracing."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Keeps what is done with tensors out of the graph that is being traced."""
    return torch.utils._python_dispatch._disable_current_modes()


def depends_on_data(size: Any) -> bool:
    """Whether a symbolic size has no value in the traced call."""
    return size.node.hint is None


def known_value(value: Any) -> Any:
    """The value in the traced call, read without a guard. A tensor has no data."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 1 if depends_on_data(value) else value.node.hint
    if isinstance(value, torch.Tensor):
        layout = known_value(value.shape), known_value(value.stride())
        return torch.empty_strided(*layout, dtype=value.dtype, device="meta")
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(known_value, value))
    return value


def faked(tensor: torch.Tensor) -> torch.Tensor:
    """With known sizes too, but heuristics may ask it for its device, or whether it needs a gradient."""
    layout = known_value(tensor.shape), known_value(tensor.stride())
    with torch._subclasses.FakeTensorMode():
        return torch.empty_strided(
            *layout, dtype=tensor.dtype, device=tensor.device, requires_grad=tensor.requires_grad
        )
