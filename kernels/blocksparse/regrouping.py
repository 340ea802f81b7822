"""Chooses which rows of a layout share a tile, so that they have many columns in common."""

import torch

# Rows are paired within runs of this many, so that the work grows with the layout, and not with its square.
_RUN = 64


def alike_together(layout: torch.Tensor, together: int) -> torch.Tensor:
    """For each head an order of its rows, in which each `together` belong together. That is a power of two.

    The rows are made up to a multiple of it with empty ones.
    """
    layout = torch.nn.functional.pad(layout, (0, 0, 0, -layout.shape[1] % together))
    if together == 1 or not layout.numel():
        return torch.arange(layout.shape[1], device="cpu").repeat(len(layout), 1)
    whole = layout.shape[1] // _RUN * _RUN
    parts = (0, _RUN, layout[:, :whole]), (whole, layout.shape[1] - whole, layout[:, whole:])
    pairs = torch.cat([start + _pairs_in_runs(part, run) for start, run, part in parts if part.numel()], 1)
    heads = torch.arange(len(layout), device="cpu")[:, None]
    unions = layout[heads, pairs[..., 0]] | layout[heads, pairs[..., 1]]
    return pairs[heads, alike_together(unions, together // 2)].flatten(1)


def _pairs_in_runs(layout: torch.Tensor, run: int) -> torch.Tensor:
    heads, rows, columns = layout.shape
    pairs = _pairs(layout.reshape(-1, run, columns)).view(heads, rows // run, run // 2, 2)
    return (pairs + torch.arange(0, rows, run, device="cpu")[:, None, None]).flatten(1, 2)


def _pairs(layout: torch.Tensor) -> torch.Tensor:
    """[heads, pairs, 2], in the order of their first rows. Of those left, the two that share most go together."""
    rows, heads, ones = layout.shape[1], torch.arange(len(layout), device="cpu"), layout.float()
    with torch.autocast("cpu", enabled=False):
        shared = (ones @ ones.mT + 1).triu(1)
    partners = torch.full(layout.shape[:2], -1, device="cpu")
    for _ in range(rows // 2):
        best = shared.flatten(1).argmax(1)
        partners[heads, best // rows] = best % rows
        for taken in (best // rows, best % rows):
            shared[heads, taken] = shared[heads, :, taken] = 0
    return torch.stack([(partners >= 0).nonzero()[:, 1], partners[partners >= 0]], 1).view(len(layout), -1, 2)
