"""The tables of the warp-specialised kernel.

A *strip* is 64 rows of the sparse operand, and a *cell* 64 columns of a strip. A *piece* is a block of a cell, or a
quarter of a block of 128, which is numbered as four times its place, plus two if it is lower and one if it is right.
A task takes several strips, in a *step* for each column in which one of them has a cell. Its part of the table is its
strips' numbers and then its steps. A step is its column, its number of pieces, a word for each strip, and the pieces.
A word's low 16 bits say which places of the cell have a piece, and the others how many of the step's come before.
"""

from collections.abc import Sequence

import torch

from tiletune.kernels.blocksparse.regrouping import alike_together

STRIP_ROWS = 64
# The kernel reads this far past a step.
_SPARE = 512


def strips_per_task(block: int) -> int:
    """Four narrow strips read less than two wide ones if they share most columns, but blocks of 16 would take too
    many branches.
    """
    return 4 if block == 32 else 2


def strip_tables(blocks: Sequence[torch.Tensor], sizes: Sequence[int], block: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The table, and tasks whose offsets count from its start. `blocks` has each one's head, row and column."""
    (heads, rows, columns), pieces = blocks, torch.arange(len(blocks[0]), device="cpu")
    if block > STRIP_ROWS:
        pieces = torch.arange(4 * len(pieces), device="cpu")
        heads, rows, columns = (
            heads[pieces // 4],
            2 * rows[pieces // 4] + pieces // 2 % 2,
            2 * columns[pieces // 4] + pieces % 2,
        )
    across, together = max(STRIP_ROWS // block, 1), strips_per_task(block)
    n_strips, width = (-(-size * block // STRIP_ROWS) for size in sizes[1:])
    if block > STRIP_ROWS:  # The two strips of a block row are the same.
        strips = torch.arange(n_strips, device="cpu").repeat(sizes[0], 1)
    else:
        cells = torch.zeros(sizes[0], n_strips, width, dtype=torch.bool, device="cpu")
        cells[heads, rows // across, columns // across] = True
        strips = alike_together(cells, together)
    per_head, seats = strips.shape[1] // together, strips.argsort(1)[heads, rows // across]

    # Sorted by task, then step, strip and place in the cell.
    steps, seats = (heads * per_head + seats // together) * width + columns // across, seats % together
    bits = rows % across * across + columns % across
    order = ((steps * together + seats) * across**2 + bits).argsort()
    steps, owners, counts = steps[order].unique_consecutive(return_inverse=True, return_counts=True)
    in_words = owners * together + seats[order]
    words = steps.new_zeros(len(steps) * together).index_add_(0, in_words, 1 << bits[order]).view(-1, together)
    each = torch.bincount(in_words, minlength=words.numel()).view(-1, together)
    headers = torch.column_stack([steps % max(width, 1), counts, words | (each.cumsum(1) - each) << 16])

    tasks, n_tasks = steps // max(width, 1), sizes[0] * per_head
    lengths = headers.shape[1] + counts
    task_lengths = steps.new_full((n_tasks,), together).index_add_(0, tasks, lengths)
    step_starts, task_starts = starts_of(lengths) + together * (tasks + 1), starts_of(task_lengths)
    table = steps.new_zeros(int(task_lengths.sum()) + _SPARE)
    for starts, parts in ((task_starts, strips.view(-1, together)), (step_starts, headers)):
        table[starts[:, None] + torch.arange(parts.shape[1], device="cpu")] = parts
    table[(step_starts + headers.shape[1] - starts_of(counts))[owners] + torch.arange(len(owners), device="cpu")] = (
        pieces[order]
    )
    numbers = torch.arange(n_tasks, device="cpu")
    listed = [
        numbers // max(per_head, 1),
        numbers % max(per_head, 1),
        task_starts,
        torch.bincount(tasks, minlength=n_tasks),
    ]
    # Longest first, so that short ones fill the gaps at the end.
    return table, torch.stack(listed, 1)[task_lengths.argsort(descending=True, stable=True)]


def starts_of(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0) - counts
