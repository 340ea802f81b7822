"""Kernels whose outputs are laid out by the config, and launchers that use them in different ways."""

import torch
import triton
import triton.language as tl

from tiletune.client import autotune

BLOCKS = {"BLOCK": [32, 128, 512]}


@triton.jit
def block_sums(x_ptr, sums_ptr, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = "none"):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.sum(tl.load(x_ptr + offsets, offsets < n, 0))
    tl.store(sums_ptr + tl.program_id(0), total * 1.05 if FAULT == "wrong" else total)


@triton.jit
def reorder(x_ptr, out_ptr, n, BLOCK: tl.constexpr, HOW: tl.constexpr):
    """Each way keeps the sum of the output."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets)
    if HOW == "averaged":
        x = tl.full([BLOCK], 0, tl.float32) + tl.sum(x) / BLOCK
    tl.store(out_ptr + (n - 1 - offsets if HOW == "reversed" else offsets), x)


def write_sums(kernel, x, sums):
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, sums, len(x))
    return sums


def total(kernel, x, *dims):
    return write_sums(kernel, x, x.new_zeros(triton.cdiv(len(x), 32))).view(2, -1).float().sum(*dims)


def total_of_garbage(kernel, x):
    """Right only for the smallest block, but its memory happens to hold zeros."""
    sums = torch.empty(triton.cdiv(len(x), 32), device=x.device)
    sums.data.zero_()
    return write_sums(kernel, x, sums).sum()


def total_of_valid_blocks(kernel, x, spare=0):
    sums = torch.empty(triton.cdiv(len(x), 32), device=x.device)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, sums, len(x))
    return sums[: triton.cdiv(len(x), kernel.best_config.kwargs["BLOCK"]) + spare].sum(0)


WITH_WORKLOAD = autotune(BLOCKS, ["n"], name="partial_sums.with_workload")(block_sums)
WITH_WORKLOAD.workload(lambda n, device: total_of_valid_blocks(WITH_WORKLOAD, torch.rand(n, device=device)))
