"""What the operators that are registered with torch share.

They are opaque to `torch.compile`, and look their config up when they run, so one graph serves every bucket.
"""

import ast

import torch

from tiletune.core.values import Config


def wants_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def needs_operator(tensor: torch.Tensor) -> bool:
    """A plain eager call skips torch's dispatcher, which would take longer than the launch."""
    return torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or wants_gradient(tensor)


def config_text(config: Config | None) -> str | None:
    """An operator cannot take a dict. `torch.compile` can trace this, and not `json.dumps`."""
    if config is None:
        return None
    return "{" + "".join([f"'{name}': {value}, " for name, value in config.items()]) + "}"


def read_config(text: str | None) -> Config | None:
    try:
        return None if text is None else dict(ast.literal_eval(text))
    except (SyntaxError, ValueError):
        raise ValueError(f"the values of the config {text} must be numbers or booleans") from None
