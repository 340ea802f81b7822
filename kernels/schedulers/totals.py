"""The running totals of the sequences' blocks, in which a program finds its sequence by a binary search."""

import torch
import triton
import triton.language as tl

from tiletune.compat.direct_launch import launcher_for
from tiletune.kernels.shared.arguments import on_device_of
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start

_CHUNK, _WARPS = 4096, 16


@triton.jit(do_not_specialize=["batches", "rows", "most"], do_not_specialize_on_alignment=["lengths_ptr"])
def sum_blocks(
    lengths_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    most: tl.tensor,
    CUMULATIVE: tl.constexpr,
    PACKED: tl.constexpr,
    TILE_M: tl.constexpr,
    CHUNK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The host cannot check lengths without waiting for them, so wrong ones are cut to what the grid holds."""
    let_next_kernel_start(ARCH)
    await_earlier_kernels(ARCH)
    tl.store(totals_ptr, 0)
    before = tl.zeros((), tl.int64)
    for start in tl.range(0, batches, CHUNK, num_stages=1):
        batch = start + tl.arange(0, CHUNK)
        lengths = tl.maximum(tl.load(lengths_ptr + batch, mask=batch < batches, other=0).to(tl.int64), 0)
        if CUMULATIVE:
            lengths = tl.maximum(tl.load(lengths_ptr + batch + 1, mask=batch < batches, other=0), lengths) - lengths
        blocks = tl.cdiv(tl.minimum(lengths, rows) * PACKED, TILE_M)
        tl.store(totals_ptr + 1 + batch, tl.minimum(before + tl.cumsum(blocks, axis=0), most), mask=batch < batches)
        before += tl.sum(blocks, axis=0)


def block_totals(lengths: torch.Tensor, batches: int, rows: int, packed: int, tile_m: int, most: int) -> torch.Tensor:
    """`lengths` holds running totals if it is longer than the batch."""
    totals = lengths.new_empty(batches + 1, dtype=torch.int32)
    with on_device_of(lengths):
        arguments, constants = (lengths.contiguous(), totals, batches, rows, most), (packed, tile_m, _CHUNK)
        launcher_for(lengths.device)(sum_blocks, 1, arguments, (len(lengths) > batches, *constants), _WARPS)
    return totals
