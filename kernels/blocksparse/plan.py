"""A product's fixed options, and the index tables that its layout gives."""

from dataclasses import dataclass

import torch

BLOCKS = (16, 32, 64, 128)
MODES = ("sdd", "dsd", "dds")
GROUP_SIZES = (1, 2, 4, 8, 16)
WIDEST_TILE = 256


@dataclass(frozen=True)
class Plan:
    mode: str
    block: int
    trans_a: bool
    trans_b: bool
    trans_c: bool
    layout: torch.Tensor
    """Boolean [heads, rows, columns], on the CPU."""
    nnz: int
    flipped: bool
    """Whether the kernel walks the stored layout by columns."""
    entries: torch.Tensor
    """[nnz, 2], row by row: each block's column and its place in the sparse tensor."""
    tasks: dict[int, torch.Tensor]
    """[n, 4]: head, row, first entry and number of entries. sdd has a table per group size; the others one, at 0."""

    @classmethod
    def build(
        cls, layout: torch.Tensor, block: int, mode: str, device: torch.device, transposes: tuple[bool, bool, bool]
    ) -> "Plan":
        trans_a, trans_b, _ = transposes
        # dds runs as the transposed dsd product.
        flipped = {"sdd": False, "dsd": trans_a, "dds": not trans_b}[mode]
        places = (layout.flatten().cumsum(0) - 1).view(layout.shape)
        walked, places = (layout.mT, places.mT) if flipped else (layout, places)
        entries = torch.stack([walked.nonzero()[:, 2], places[walked]], dim=1)

        counts = walked.sum(dim=2).flatten()
        numbers, height = torch.arange(len(counts), device="cpu"), max(walked.shape[1], 1)
        rows = torch.stack([numbers // height, numbers % height, counts.cumsum(0) - counts, counts], dim=1)
        if mode == "sdd":
            tasks = {size: _split_rows(rows, size) for size in GROUP_SIZES if size * block <= WIDEST_TILE}
        else:
            # Longest rows first, so that short ones fill the gaps at the end.
            tasks = {0: rows[counts.argsort(descending=True, stable=True)]}
        tasks = {size: table.to(device, torch.int32) for size, table in tasks.items()}
        return cls(mode, block, *transposes, layout, len(entries), flipped, entries.to(device, torch.int32), tasks)


def _split_rows(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Cuts each row into groups of at most `size` blocks."""
    per_row = (rows[:, 3] + size - 1) // size
    owners = torch.repeat_interleave(per_row)
    skipped = size * (torch.arange(len(owners), device="cpu") - (per_row.cumsum(0) - per_row)[owners])
    groups = rows[owners]
    groups[:, 2] += skipped
    groups[:, 3] = (groups[:, 3] - skipped).clamp(max=size)
    return groups
