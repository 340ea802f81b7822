"""What the operators that are registered with torch share.

They are opaque to `torch.compile`, and look their config up when they run, so one graph serves every bucket.
"""

import ast
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from tiletune.compat.tensors import is_zero_tensor
from tiletune.core.values import Config

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def wants_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def needs_autograd(tensor: torch.Tensor) -> bool:
    """Autograd refuses a forward-mode tangent, which a plain launch would lose silently."""
    return wants_gradient(tensor) or unpack_dual(tensor).tangent is not None


def needs_operator(tensor: torch.Tensor) -> bool:
    """A plain eager call skips torch's dispatcher, which would take longer than the launch.

    Only the dispatcher gives a lazily negated or zero tensor the memory that it stands for.
    """
    return torch.compiler.is_compiling() or type(tensor) not in _PLAIN or tensor.is_neg() or is_zero_tensor(tensor)


def eager_function(name: str, run: Callable[..., Any], remember: Callable[..., None], differentiate: Any) -> Any:
    """Gives `run` the gradient of an operator, for a fraction of the operator's host time."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        remember(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    return type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]


def config_text(config: Config | None) -> str | None:
    """An operator cannot take a dict. `torch.compile` can trace this, and not `json.dumps`."""
    if config is None:
        return None
    # `index` makes a symbolic integer a constant.
    values = {name: operator.index(value) if type(value) is int else value for name, value in config.items()}
    quotes = {name: "'" if type(value) is str else "" for name, value in values.items()}
    return "{" + "".join([f"'{name}': {quotes[name]}{value}{quotes[name]}, " for name, value in values.items()]) + "}"


def read_config(text: str | None) -> Config | None:
    try:
        return None if text is None else dict(ast.literal_eval(text))
    except (SyntaxError, ValueError):
        raise ValueError(f"the values of the config {text} must be numbers, booleans or plain words") from None
