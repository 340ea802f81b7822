"""Compares a launcher's result with the reference's."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tiletune.client.declaration import Tolerance

# Bounds the memory that a comparison takes.
_CHUNK = 1 << 26


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """`torch.empty` gives NaN, or the largest integer, instead of what the last config left there."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def leaves(value: Any, path: str = "result") -> dict[str, Any]:
    """The tensors and scalars in a nested result, by their paths."""
    children: list[tuple[str, Any]]
    if dataclasses.is_dataclass(value):
        children = [(f"{path}.{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        children = [(f"{path}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        children = [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    else:
        return {path: value}
    return {name: leaf for child_path, child in children for name, leaf in leaves(child, child_path).items()}


def find_difference(result: Any, expected: Any, tolerance: Tolerance) -> str | None:
    """Describes the first difference beyond the tolerance. A reference may have a higher precision."""
    ours, theirs = leaves(result), leaves(expected)
    if ours.keys() != theirs.keys():
        return f"the launcher returned {', '.join(ours)}, but the reference {', '.join(theirs)}"
    for path, wanted in theirs.items():
        found = ours[path]
        if isinstance(found, torch.Tensor) and isinstance(wanted, torch.Tensor):
            if difference := _tensor_difference(found, wanted, tolerance):
                return f"{path} {difference}"
        elif isinstance(found, torch.Tensor) or isinstance(wanted, torch.Tensor) or found != wanted:
            return f"{path} is {found!r:.60}, not {wanted!r:.60}"
    return None


def _tensor_difference(found: torch.Tensor, wanted: torch.Tensor, tolerance: Tolerance) -> str | None:
    if found.shape != wanted.shape:
        return f"has shape {tuple(found.shape)}, not {tuple(wanted.shape)}"
    if found.is_floating_point() != wanted.is_floating_point():
        return f"has dtype {found.dtype}, not {wanted.dtype}"
    found, wanted = found.reshape(-1), wanted.reshape(-1).to(found.device)
    for start in range(0, len(found), _CHUNK):
        ours, theirs = found[start : start + _CHUNK], wanted[start : start + _CHUNK]
        if ours.is_floating_point():
            wide = torch.float64 if theirs.dtype == torch.float64 else torch.float32
            good = torch.isclose(ours.to(wide), theirs.to(wide), tolerance.rtol, tolerance.atol, equal_nan=True)
        else:
            good = ours == theirs
        if not good.all():
            first = int(good.to(torch.uint8).argmin())
            return f"holds {ours[first].item():.7g} at element {start + first}, not {theirs[first].item():.7g}"
    return None
