"""Triton kernels in place of the servers' CUDA extensions: the top-k and sort, the activation, quantising and the sum.

All use programmatic dependent launch, as our own kernels do.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from benchmarks.moe.layers import FP8_BLOCK
from tiletune.compat.direct_launch import launcher_for
from tiletune.core.sizes import ceil_div
from tiletune.kernels.routing import routing
from tiletune.kernels.routing.outputs import HEIGHTS
from tiletune.kernels.shared.floats import narrow
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start

# Four warps, in which each thread moves 16 bytes at a time.
BLOCK, WARPS = 1024, 4


class Picks(NamedTuple):
    """As both servers' products take them. Pick j of token t is slot t*k+j."""

    weights: torch.Tensor
    ids: torch.Tensor
    slots: torch.Tensor | None
    """Grouped by expert, and padded to whole tiles with the number of slots. None if each slot is a tile."""
    tile_experts: torch.Tensor
    padded_length: torch.Tensor


@triton.jit
def _pad_groups(
    routed: tl.tensor,
    picks: tl.tensor,
    n_slots: tl.tensor,
    HEIGHT: tl.constexpr,
    ALONE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """ALONE is the height of a slot's own tile, if the product is not to use the groups."""
    gates_ptr, sorted_ptr, offsets_ptr, tile_map_ptr, n_tiles_ptr = routed
    weights_ptr, ids_ptr, slots_ptr, tile_experts_ptr, length_ptr = picks
    await_earlier_kernels(ARCH)
    let_next_kernel_start(ARCH)
    tile, rows = tl.program_id(0), tl.arange(0, HEIGHT)
    if tile == 0:
        tl.store(length_ptr, tl.load(n_tiles_ptr) * HEIGHT if ALONE is None else n_slots * ALONE)
    entry = tl.load(tile_map_ptr + tile)
    if entry >= 0:
        expert = entry & 0xFFFF
        positions = tl.load(offsets_ptr + expert) + (entry >> 16) * HEIGHT + rows
        used = positions < tl.load(offsets_ptr + expert + 1)
        slots = tl.load(sorted_ptr + positions, mask=used, other=n_slots)
        tl.store(weights_ptr + slots, tl.load(gates_ptr + positions, mask=used), mask=used)
        tl.store(ids_ptr + slots, expert, mask=used)
        tl.store(slots_ptr + tile * HEIGHT + rows, slots)
        tl.store(tile_experts_ptr + tile, expert)


def pick_and_sort(logits: torch.Tensor, topk: int, height: int, sort: bool = True) -> Picks:
    """Our routing, and one launch that pads its groups to tiles of `height` rows."""
    data, gather, _ = routing(logits, topk)
    height, alone = (height, None) if sort else (HEIGHTS[0], height)
    tables, shape, n_slots = data.expt_data, (len(logits), topk), len(logits) * topk
    tiles, integers = data.n_blocks(n_slots, height), gather.src_indx.new_empty
    weights = logits.new_empty(shape, dtype=torch.float32)
    picks = Picks(weights, integers(shape), integers(tiles * height), integers(tiles), integers(1))
    tile_tables = tables.block_pid_map[height], tables.token_offs_pad[height][-1:]
    routed = data.gate_scal, gather.src_indx, tables.token_offs_raw, *tile_tables
    launcher_for(logits.device)(
        _pad_groups, tiles, (routed, tuple(picks), n_slots), (height, alone), ceil_div(height, 32)
    )
    return picks if sort else picks._replace(slots=None, tile_experts=picks.ids.view(-1))


@triton.jit
def _silu_and_multiply(
    both_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_earlier_kernels(ARCH)
    let_next_kernel_start(ARCH)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate_ptrs = both_ptr + (offsets // WIDTH).to(tl.int64) * (2 * WIDTH) + offsets % WIDTH
    gate = tl.load(gate_ptrs, mask=offsets < size).to(tl.float32)
    up = tl.load(gate_ptrs + WIDTH, mask=offsets < size).to(tl.float32)
    tl.store(out_ptr + offsets, gate * tl.sigmoid(gate) * up, mask=offsets < size)


def activate(both: torch.Tensor) -> torch.Tensor:
    """From [rows, 2 * width], in halves, to [rows, width]."""
    out = both.new_empty(len(both), both.shape[1] // 2)
    launch, size = launcher_for(both.device), out.numel()
    launch(_silu_and_multiply, ceil_div(size, BLOCK), (both, out, size), (out.shape[1], BLOCK), WARPS)
    return out


@triton.jit
def _quantise(
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    n_runs: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATES: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_earlier_kernels(ARCH)
    let_next_kernel_start(ARCH)
    runs = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    offsets, inside = runs[:, None] * RUN + tl.arange(0, RUN)[None, :], (runs < n_runs)[:, None]
    if ACTIVATES:
        gate_ptrs = rows_ptr + (offsets // WIDTH).to(tl.int64) * (2 * WIDTH) + offsets % WIDTH
        gate = tl.load(gate_ptrs, mask=inside).to(tl.float32)
        values = gate * tl.sigmoid(gate) * tl.load(gate_ptrs + WIDTH, mask=inside).to(tl.float32)
    else:
        values = tl.load(rows_ptr + offsets, mask=inside).to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-10) / 448
    tl.store(scales_ptr + runs, scales, mask=runs < n_runs)
    bits = narrow(values / scales[:, None], "float8_e4m3fn", ARCH)
    tl.store(out_ptr + offsets, bits.to(out_ptr.dtype.element_ty, bitcast=True), mask=inside)


def quantise(rows: torch.Tensor, activates: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """To fp8 and its scales. With `activates`, in one launch with the activation, as vLLM's extension does."""
    width = rows.shape[1] // (1 + activates)
    out = rows.new_empty(len(rows), width, dtype=torch.float8_e4m3fn)
    scales, runs = rows.new_empty(len(rows), width // FP8_BLOCK, dtype=torch.float32), BLOCK // FP8_BLOCK
    arguments, constants = (rows, out, scales, scales.numel()), (width, activates, FP8_BLOCK, runs)
    launcher_for(rows.device)(_quantise, ceil_div(scales.numel(), runs), arguments, constants, WARPS)
    return out, scales


@triton.jit
def _add_rows(
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    TOPK: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_earlier_kernels(ARCH)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first_ptrs = rows_ptr + (offsets // HIDDEN).to(tl.int64) * (TOPK * HIDDEN) + offsets % HIDDEN
    total = tl.zeros([BLOCK], tl.float32)
    for pick in tl.static_range(TOPK):
        total += tl.load(first_ptrs + pick * HIDDEN, mask=offsets < size).to(tl.float32)
    tl.store(out_ptr + offsets, total, mask=offsets < size)


def add_picks(rows: torch.Tensor) -> torch.Tensor:
    """From [tokens, topk, hidden] to [tokens, hidden]."""
    tokens, topk, hidden = rows.shape
    out, size = rows.new_empty(tokens, hidden), tokens * hidden
    launcher_for(rows.device)(_add_rows, ceil_div(size, BLOCK), (rows, out, size), (topk, hidden, BLOCK), WARPS)
    return out
