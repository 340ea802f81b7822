"""Compares a launcher's result with the reference's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tiletune.client.tunable import Tolerance
from tiletune.tuner.checking.tensors import leaves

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


def find_difference(result: Any, expected: Any, tolerance: Tolerance, name: str = "result") -> str | None:
    """Describes the first difference beyond the tolerance. A reference may have a higher precision."""
    ours, theirs = leaves(result, name), leaves(expected, name)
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
