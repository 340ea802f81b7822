"""Allocates routing's outputs and launches the kernels of the chosen algorithm."""

from typing import NamedTuple

import torch

from tiletune.core.values import Config
from tiletune.kernels.common import ceil_div, power_of_two_from
from tiletune.kernels.routing import kernel
from tiletune.kernels.routing.outputs import ExptData, Routed, assemble, assemble_expt_data, most_tiles, tile_heights
from tiletune.kernels.routing.tables import tables_from_histogram

MAP_CHUNK = 512
SCAN_ROWS = 512
SCAN_COLUMNS = 4
COUNTS_PER_WARP = 1024


class _Tables(NamedTuple):
    """In the order in which the kernels take them."""

    hist: torch.Tensor
    offsets: torch.Tensor
    tile_offsets: torch.Tensor
    tile_maps: torch.Tensor
    map_length: int

    @property
    def tasks(self) -> int:
        return self.tile_maps.shape[0] * max(1, ceil_div(self.map_length, MAP_CHUNK))

    def expt_data(self, busiest: int) -> ExptData:
        return assemble_expt_data(self.hist, self.offsets, self.tile_offsets, self.tile_maps, busiest)


def _allocate_tables(hist: torch.Tensor, n_slots: int) -> _Tables:
    experts, heights = hist.shape[0], tile_heights()
    length = most_tiles(n_slots, experts, heights[0])
    tile_offsets, tile_maps = hist.new_empty(len(heights), experts + 1), hist.new_empty(len(heights), length)
    return _Tables(hist, hist.new_empty(experts + 1), tile_offsets, tile_maps, length)


def launch_tables(hist: torch.Tensor, n_slots: int) -> ExptData:
    """`hist` is contiguous int32."""
    tables, experts = _allocate_tables(hist, n_slots), hist.shape[0]
    padded = power_of_two_from(experts)
    tables_from_histogram[(tables.tasks,)](
        *tables, experts, padded, len(tile_heights()), MAP_CHUNK, num_warps=4 if padded <= 2048 else 16
    )
    return tables.expt_data(n_slots)


def launch_routing(
    config: Config,
    logits: torch.Tensor,
    k: int,
    softmax_first: bool,
    given: torch.Tensor | None = None,
    parts: int = 1,
    n_rows: torch.Tensor | int | None = None,
) -> Routed:
    """`logits` has at least one row, and `given` is contiguous."""
    n_tokens, experts = logits.shape
    n_slots, kept, heights = n_tokens * k, experts // parts, len(tile_heights())
    slots = logits.new_empty(n_slots, dtype=torch.int32)
    gates, positions = logits.new_empty(n_slots), slots.new_empty(n_slots)
    tables = _allocate_tables(slots.new_empty(kept), n_slots)

    n_rows_tensor = n_rows if isinstance(n_rows, torch.Tensor) else None
    row_limit = min(n_rows, n_tokens) if isinstance(n_rows, int) else n_tokens
    inputs = (logits, given, n_rows_tensor, n_tokens, row_limit, *logits.stride())
    outputs = (gates, slots, positions, *tables)
    sizes = (experts, power_of_two_from(experts), kept, k, power_of_two_from(k), softmax_first)
    if config["LAUNCHES"] == 1:
        kernel.route_few[(heights + 1,)](
            *inputs, *outputs, *sizes, heights, power_of_two_from(n_tokens), num_warps=config["num_warps"]
        )
    else:
        block, scanned = config["BLOCK"], config["LAUNCHES"] == 3
        n_blocks, kept_pad = ceil_div(n_tokens, block), power_of_two_from(kept)
        ranks, weights, counts = slots.new_empty(n_slots), logits.new_empty(n_slots), slots.new_empty(n_blocks, kept)
        kernel.count_picks[(n_blocks,)](*inputs, ranks, weights, counts, *sizes, block, num_warps=config["num_warps"])
        if scanned:
            before = torch.empty_like(counts)
            kernel.scan_counts[(ceil_div(kept, SCAN_COLUMNS),)](
                counts, before, tables.hist, n_blocks, kept, SCAN_ROWS, SCAN_COLUMNS, num_warps=8
            )
            counts = before
        kernel.place_picks[(tables.tasks + n_blocks,)](
            *(ranks, weights, counts, n_blocks, n_slots, *outputs, kept, kept_pad, heights, MAP_CHUNK),
            SLOTS=block * k,
            SLOTS_PAD=block * power_of_two_from(k),
            ROWS=1 if scanned else max(1, config["PLACE_WARPS"] * COUNTS_PER_WARP // kept_pad),
            SCANNED=scanned,
            num_warps=config["PLACE_WARPS"],
            num_stages=config.get("num_stages", 1),
        )
    return assemble(gates, slots, positions, k, tables.expt_data(n_tokens if given is None else n_slots))
