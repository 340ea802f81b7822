"""Checks a layout, tells its pattern, and makes layouts of each pattern for tuning."""

import math

import torch

PATTERNS = ("random", "causal", "banded", "heavy")
_FEWEST_BLOCKS_FOR_A_PATTERN = 4
_BAND_FILL = 0.75
# A random layout's longest row or column is all but never this many standard deviations above the mean.
_HEAVY_DEVIATIONS = 6


def checked_layout(layout: torch.Tensor) -> torch.Tensor:
    """A boolean copy on the CPU."""
    layout = torch.as_tensor(layout, device="cpu")
    if layout.ndim != 3:
        raise ValueError(f"layout must have shape [heads, rows, columns], not {tuple(layout.shape)}")
    if ((layout != 0) & (layout != 1)).any():
        raise ValueError("layout must hold only 0 and 1")
    return (layout != 0).contiguous()


def pattern_of(layout: torch.Tensor) -> str:
    heads, rows, columns = layout.shape
    nnz = int(layout.sum())
    if nnz == 0 or min(rows, columns) < _FEWEST_BLOCKS_FOR_A_PATTERN:
        return "random"
    offsets = _offsets(rows, columns)
    lowest, highest = offsets[layout.any(0)].aminmax()
    in_band = heads * int(((offsets >= lowest) & (offsets <= highest)).sum())
    if nnz >= _BAND_FILL * in_band and offsets.min() < lowest and highest < offsets.max():
        return "banded"
    if min(highest, -lowest) < max(rows, columns):
        return "causal"
    density = nnz / layout.numel()
    for axis in (1, 2):
        mean = density * layout.shape[axis]
        if layout.sum(axis).max() > mean + _HEAVY_DEVIATIONS * math.sqrt(mean * (1 - density)) + 2:
            return "heavy"
    return "random"


def make_layout(pattern: str, rows: int, columns: int, density: float) -> torch.Tensor:
    """One head. A causal layout is a part of the lower triangle, until the density asks for more."""
    offsets, scores = _offsets(rows, columns), torch.rand(rows, columns, dtype=torch.float64, device="cpu")
    if pattern == "banded":
        scores += offsets.abs()
    elif pattern == "causal":
        scores += torch.where(offsets >= max(rows, columns), offsets, -(offsets.abs() < max(rows, columns)).long())
    elif pattern == "heavy":
        # Full rows and columns, such as attention's global tokens, take about a quarter of the blocks.
        scores[: math.ceil(rows * density / 8)] -= 1
        scores[:, : math.ceil(columns * density / 8)] -= 1
    layout = torch.zeros(rows * columns, dtype=torch.bool, device="cpu")
    layout[scores.flatten().argsort()[: max(1, round(density * rows * columns))]] = True
    return layout.view(1, rows, columns)


def _offsets(rows: int, columns: int) -> torch.Tensor:
    """How far right of the diagonal each block's centre lies, in units that make it a whole number."""
    down, across = (2 * torch.arange(size, device="cpu") + 1 for size in (rows, columns))
    return across * rows - down[:, None] * columns
