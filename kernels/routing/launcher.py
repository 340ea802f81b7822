"""Allocates routing's outputs and launches the kernels of the chosen algorithm."""

import torch

from tiletune.compat.direct_launch import Launcher, launcher_for
from tiletune.compat.sole_launch import sole_launcher_for
from tiletune.core.sizes import ceil_div, power_of_two_from
from tiletune.core.values import Config
from tiletune.kernels.routing import kernel
from tiletune.kernels.routing.counts import scan_counts
from tiletune.kernels.routing.outputs import HEIGHTS, Outputs, allocate, allocate_tables
from tiletune.kernels.routing.request import Request
from tiletune.kernels.routing.tables import tables_from_histogram

MAP_ENTRIES_PER_PART = 128
MOST_PARTS = 64
SCAN_WARPS = 8
# Eight counts fill a 32-byte sector.
SCAN_COLUMNS = 8
MOST_SCANNERS = 128
LONGEST_RUN = 32


def launch_tables(hist: torch.Tensor, n_slots: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`hist` is contiguous int32."""
    tables, experts = allocate_tables(hist, n_slots), hist.shape[0]
    length, padded = tables[-1].numel() // len(HEIGHTS), power_of_two_from(experts)
    launch, warps = launcher_for(hist.device), 4 if padded <= 2048 else 16
    launch(tables_from_histogram, _tasks(length), (hist, *tables, length), (experts, padded, len(HEIGHTS)), warps)
    return tables


def launch_alone(config: Config, request: Request) -> Outputs:
    """For routing as an operation of its own, where no kernel of ours follows."""
    if config["LAUNCHES"] > 1:
        return launch_routing(config, request)
    scores, kept, warps = request.scores, request.kept, config["num_warps"]
    outputs = allocate(scores, len(scores) * request.k, kept)
    arguments = *request.inputs(), tuple(outputs), outputs.tile_maps.numel() // len(HEIGHTS)
    constants = *request.constants(power_of_two_from(len(scores)), warps), power_of_two_from(kept), len(HEIGHTS)
    sole_launcher_for(scores.device)(kernel.route_few, len(HEIGHTS) + 2, arguments, constants, warps)
    return outputs


def launch_routing(config: Config, request: Request) -> Outputs:
    """There is at least one token."""
    scores, k, kept = request.scores, request.k, request.kept
    n_tokens, warps, launch = scores.shape[0], config["num_warps"], launcher_for(scores.device)
    outputs, padded = allocate(scores, n_tokens * k, kept), power_of_two_from(kept)
    length = outputs.tile_maps.numel() // len(HEIGHTS)
    if config["LAUNCHES"] == 1:
        constants = *request.constants(power_of_two_from(n_tokens), warps), padded, len(HEIGHTS)
        launch(kernel.route_few, len(HEIGHTS) + 2, (*request.inputs(), tuple(outputs), length), constants, warps)
        return outputs

    block, scanned = config["BLOCK"], config["LAUNCHES"] == 3
    n_blocks, weights = ceil_div(n_tokens, block), scores.new_empty(n_tokens * k)
    counts = scores.new_empty(n_blocks * padded, dtype=torch.int32 if scanned else torch.int16)
    # The ranks wait where the positions will go.
    arguments = *request.inputs(), outputs.positions, weights, counts
    launch(kernel.count_picks, n_blocks, arguments, (*request.constants(block, warps), padded), warps)
    if scanned:
        _scan(launch, counts, outputs.hist, n_blocks)
    place_warps, rows = config["PLACE_WARPS"], None if scanned else power_of_two_from(n_blocks)
    # At a width of 1, Triton would spread a warp over rows, which takes ten times as long.
    width = 1 if scanned else min(padded, max(2, padded // (32 * place_warps)))
    launch(
        kernel.place_picks,
        _tasks(length) + n_blocks,
        (weights, counts, n_blocks, n_tokens * k, tuple(outputs), length),
        (kept, padded, len(HEIGHTS), block * k, block * power_of_two_from(k), rows, width, scanned and config["SORT"]),
        place_warps,
    )
    return outputs


def _scan(launch: Launcher, counts: torch.Tensor, hist: torch.Tensor, n_blocks: int) -> None:
    experts = hist.shape[0]
    padded = power_of_two_from(experts)
    columns = min(padded, max(SCAN_COLUMNS, padded // MOST_SCANNERS))
    runs = max(1, 32 * SCAN_WARPS // columns)
    constants = experts, padded, columns, runs, min(LONGEST_RUN, power_of_two_from(ceil_div(n_blocks, runs)))
    launch(scan_counts, ceil_div(experts, columns), (counts, hist, n_blocks), constants, SCAN_WARPS)


def _tasks(map_length: int) -> int:
    """The programs that write the tables."""
    return (len(HEIGHTS) + 1) * min(map_length // MAP_ENTRIES_PER_PART + 1, MOST_PARTS)
