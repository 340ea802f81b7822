"""Allocates routing's outputs and launches the kernels of the chosen algorithm."""

from typing import Any

import torch

from tiletune.core.values import Config
from tiletune.kernels.common import ceil_div, power_of_two_from
from tiletune.kernels.hardware import launch_options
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
    length, padded = tables[-1].shape[1], power_of_two_from(experts)
    tables_from_histogram[(_parts(length), len(HEIGHTS) + 1)](
        *(hist, *tables, length, experts, padded, len(HEIGHTS)),
        num_warps=4 if padded <= 2048 else 16,
        **launch_options(hist.device),
    )
    return tables


def launch_routing(config: Config, request: Request) -> Outputs:
    """There is at least one token."""
    scores, k, kept = request.scores, request.k, request.kept
    n_tokens, warps, options = scores.shape[0], config["num_warps"], launch_options(scores.device)
    outputs, padded = allocate(scores, n_tokens * k, kept), power_of_two_from(kept)
    length = outputs.tile_maps.shape[1]
    if config["LAUNCHES"] == 1:
        constants = request.constants(power_of_two_from(n_tokens), warps)
        kernel.route_few[(len(HEIGHTS) + 2,)](
            *request.inputs(), tuple(outputs), length, *constants, padded, len(HEIGHTS), num_warps=warps, **options
        )
        return outputs

    block, scanned = config["BLOCK"], config["LAUNCHES"] == 3
    n_blocks, weights = ceil_div(n_tokens, block), scores.new_empty(n_tokens * k)
    counts = scores.new_empty(n_blocks * padded, dtype=torch.int32 if scanned else torch.int16)
    # The ranks wait where the positions will go.
    kernel.count_picks[(n_blocks,)](
        *(*request.inputs(), outputs.positions, weights, counts, *request.constants(block, warps), padded),
        num_warps=warps,
        **options,
    )
    if scanned:
        _scan(counts, outputs.hist, n_blocks, options)
    place_warps, rows = config["PLACE_WARPS"], None if scanned else power_of_two_from(n_blocks)
    # At a width of 1, Triton would spread a warp over rows, which takes ten times as long.
    width = 1 if scanned else max(2, padded // (32 * place_warps))
    kernel.place_picks[((len(HEIGHTS) + 1) * _parts(length) + n_blocks,)](
        *(weights, counts, n_blocks, n_tokens * k, tuple(outputs), length, kept, padded, len(HEIGHTS)),
        *(block * k, block * power_of_two_from(k), rows, min(width, padded), scanned and config["SORT"]),
        num_warps=place_warps,
        **options,
    )
    return outputs


def _scan(counts: torch.Tensor, hist: torch.Tensor, n_blocks: int, options: dict[str, Any]) -> None:
    experts, padded = hist.shape[0], power_of_two_from(hist.shape[0])
    columns = min(padded, max(SCAN_COLUMNS, padded // MOST_SCANNERS))
    runs = max(1, 32 * SCAN_WARPS // columns)
    run = min(LONGEST_RUN, power_of_two_from(ceil_div(n_blocks, runs)))
    scan_counts[(ceil_div(experts, columns),)](
        counts, hist, n_blocks, experts, padded, columns, runs, run, num_warps=SCAN_WARPS, **options
    )


def _parts(map_length: int) -> int:
    return min(map_length // MAP_ENTRIES_PER_PART + 1, MOST_PARTS)
