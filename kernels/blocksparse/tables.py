"""The index tables that a layout gives, packed into one int32 tensor.

A *band* is a few adjacent block rows, computed as one tile. Its *entries* are the block columns that any of them has:
each is the column, then each row's place in the sparse tensor, or -1. A *task* is a head, a band, the offset of its
first entry and a number of entries.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from tiletune.kernels.blocksparse.strips import starts_of, strip_tables

TASK_SIZE = 4
BAND_HEIGHTS = (64, 128)
TILE_WIDTHS = (64, 128, 256)
# Tasks that run at the same time then cover a squarish part of a sampled product, which reads the least.
_ROWS_TOGETHER = 2048


class Walk(NamedTuple):
    """Names a list of tasks."""

    by_columns: bool
    tile_m: int
    """0 for the tasks that `strips.py` describes."""
    tile_n: int = 0
    """The most columns of a task; 0 for whole bands."""


@functools.cache
def walks_for(block: int) -> Mapping[Walk, int]:
    """Those of a product and of its gradients, each with its position among the spans."""
    heights = [block, *(height for height in BAND_HEIGHTS if height > block)]
    walks = [Walk(False, height, width) for height in heights for width in (0, *TILE_WIDTHS) if not 0 < width < block]
    if block < TILE_WIDTHS[0]:
        walks.insert(1, Walk(False, block, block))
    for height in heights:
        widths = TILE_WIDTHS[1:] if block < height == BAND_HEIGHTS[0] else ()
        walks += [Walk(True, height, width) for width in (0, *widths)]
    return {walk: 2 * number for number, walk in enumerate([*walks, Walk(False, 0), Walk(True, 0)])}


def build_tables(layout: torch.Tensor, block: int) -> tuple[torch.Tensor, Sequence[int]]:
    """The tables, and the spans: for each walk, the offset and the number of its tasks."""
    heads, rows, columns = layout.nonzero().unbind(1)
    parts, spans, size = [], list[int](), 0
    for walk in walks_for(block):
        blocks = (heads, columns, rows) if walk.by_columns else (heads, rows, columns)
        sizes = (layout.mT if walk.by_columns else layout).shape
        if not walk.tile_m:
            entries, tasks = strip_tables(blocks, sizes, block)
            parts.append(entries)
            entries_at, size, entries = size, size + entries.numel(), entries[:, None]
        elif not walk.tile_n:
            entries, bands = _bands(*blocks, sizes, walk.tile_m // block)
            # Longest first, so that short ones fill the gaps at the end.
            tasks = bands[bands[:, 3].argsort(descending=True, stable=True)]
            parts.append(entries.flatten())
            entries_at, size = size, size + entries.numel()
        else:
            tasks = _cut_bands(bands, entries[:, 0], walk.tile_n // block, _ROWS_TOGETHER // walk.tile_m)
        tasks[:, 2] = entries_at + tasks[:, 2] * entries.shape[1]
        parts.append(tasks.flatten())
        spans += size, len(tasks)
        size += tasks.numel()
    if size >= 2**31:
        raise ValueError(f"layout has too many blocks to index, {len(heads):,}; use a larger block or fewer heads")
    return torch.cat(parts).int(), spans


def _bands(
    heads: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, sizes: Sequence[int], height: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The entries, and a task for each band, whose first entry is still an index."""
    per_head, width = -(-sizes[1] // height), max(sizes[2], 1)
    keys, owners = ((heads * per_head + rows // height) * width + columns).unique(return_inverse=True)
    # The last entry is spare: kernels fetch an entry ahead, and one for an empty band.
    entries = keys.new_full((len(keys) + 1, 1 + height), -1)
    entries[:-1, 0], entries[-1] = keys % width, 0
    entries[owners, 1 + rows % height] = torch.arange(len(owners), device="cpu")
    counts = torch.bincount(keys // width, minlength=sizes[0] * per_head)
    numbers = torch.arange(len(counts), device="cpu")
    return entries, torch.stack([numbers // max(per_head, 1), numbers % max(per_head, 1), starts_of(counts), counts], 1)


def _cut_bands(bands: torch.Tensor, columns: torch.Tensor, most: int, together: int) -> torch.Tensor:
    """Tasks of at most `most` entries. Those of half as many or fewer take less time, and end their head."""
    per_band = (bands[:, 3] + most - 1) // most
    owners = torch.repeat_interleave(per_band)
    skipped = most * (torch.arange(len(owners), device="cpu") - starts_of(per_band)[owners])
    tasks = bands[owners]
    tasks[:, 2] += skipped
    tasks[:, 3] = (tasks[:, 3] - skipped).clamp(max=most)
    order = columns[tasks[:, 2]].argsort(stable=True)
    for key in (tasks[:, 1] // together, 2 * tasks[:, 0] + (2 * tasks[:, 3] <= most)):
        order = order[key[order].argsort(stable=True)]
    return tasks[order]
