"""Sums over the count matrix, which has a row of E_PAD counts for each block of tokens."""

import triton
import triton.language as tl

from tiletune.kernels.routing.ranks import deal
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start


@triton.jit
def sum_counts(
    counts_ptr: tl.tensor,
    n_blocks: tl.tensor,
    block: tl.tensor,
    E_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's slots in all blocks, and in those before `block`, which may be None.

    Both are halves of one sum. The first wraps only if one expert has all of 65,536 slots, which moves no position.
    """
    # Narrow loads give a thread its own experts. Summing wide ones across warps takes microseconds, in bank conflicts.
    rows, experts = tl.arange(0, ROWS)[:, None], tl.max_contiguous(tl.arange(0, E_PAD), WIDTH)[None, :]
    counts = tl.load(counts_ptr + rows * E_PAD + experts, mask=rows < n_blocks, other=0)
    if block is None:
        totals = deal(tl.sum(counts.to(tl.int32), axis=0))
        before = totals
    else:
        sums = deal(tl.sum(counts.to(tl.int32) * tl.where(rows < block, 0x10001, 0x10000), axis=0))
        totals, before = (sums >> 16) & 0xFFFF, sums & 0xFFFF
    return totals, before


@triton.jit(do_not_specialize=["n_blocks"])
def scan_counts(
    counts_ptr: tl.tensor,
    hist_ptr: tl.tensor,
    n_blocks: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Replaces each count by the expert's slots in all earlier blocks, RUNS * RUN blocks at a time.

    A thread sums a run of consecutive blocks in its registers, so that threads exchange only the runs' totals.
    """
    let_next_kernel_start(ARCH)
    await_earlier_kernels(ARCH)
    experts = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pieces = tl.arange(0, RUN * RUNS)[:, None]
    total = tl.zeros((1, COLUMNS), tl.int32)
    for start in tl.range(0, n_blocks, RUNS * RUN, num_stages=1):
        blocks = start + pieces % RUNS * RUN + pieces // RUNS
        # Declared as unaligned, so that a thread holds one expert.
        pointers = counts_ptr + tl.multiple_of(blocks.to(tl.int64) * E_PAD + experts, (1, 1))
        counts = tl.reshape(tl.load(pointers, mask=blocks < n_blocks, other=0), (RUN, RUNS, COLUMNS))
        runs = tl.sum(counts, axis=0)
        before = (total + tl.cumsum(runs, axis=0) - runs)[None, :, :] + tl.cumsum(counts, axis=0) - counts
        tl.store(pointers, tl.reshape(before, pointers.shape), mask=blocks < n_blocks)
        total += tl.sum(runs, axis=0, keep_dims=True)
    tl.store(hist_ptr + experts, total, mask=experts < E)
