"""What routing returns. Pick j of token t is *slot* t*k+j; a slot's rank by (expert, slot) is its *position*."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from tiletune.core.sizes import ceil_div

# A tile map packs the tile's number within its expert into the 15 bits above the expert's id.
MOST_TILES_PER_EXPERT = 1 << 15
MOST_EXPERTS = 32767
HEIGHTS = (16, 32, 64, 128, 256) if torch.version.hip else (16, 32, 64, 128)


@dataclass
class GatherIndx:
    """`src_indx[position] = slot` and `dst_indx[slot] = position`; unused entries are -1."""

    src_indx: torch.Tensor
    dst_indx: torch.Tensor


@dataclass
class ScatterIndx:
    """The arrays of `GatherIndx`, with their names exchanged."""

    src_indx: torch.Tensor
    dst_indx: torch.Tensor


@dataclass
class ExptData:
    hist: torch.Tensor | None
    """Slots per expert."""
    token_offs_raw: torch.Tensor | None
    """Running totals of `hist`, from 0."""
    token_offs_pad: dict[int, torch.Tensor] | None
    """For each tile height, running totals of the tiles per expert."""
    block_pid_map: dict[int, torch.Tensor] | None
    """For each tile height, 65536 * i + e for tile i of expert e, then -1. A height that could overflow is left out."""


@dataclass
class RoutingData:
    gate_scal: torch.Tensor
    expt_hist: torch.Tensor
    n_expts_tot: int
    n_expts_act: int
    expt_data: ExptData | None = None
    expected_tokens_per_expt: int | None = None

    def n_blocks(self, n_rows: int, block_m: int) -> int:
        """The most tiles of `block_m` rows that `n_rows` slots can need."""
        return most_tiles(n_rows, self.n_expts_tot, block_m)


Routed: TypeAlias = tuple[RoutingData, GatherIndx, ScatterIndx]


class Outputs(NamedTuple):
    """The tensors behind a result. The tile tables hold one for each height: in rows, and end to end."""

    gates: torch.Tensor
    slots: torch.Tensor
    positions: torch.Tensor
    hist: torch.Tensor
    offsets: torch.Tensor
    tile_offsets: torch.Tensor
    tile_maps: torch.Tensor


def most_tiles(slots: int, experts: int, height: int) -> int:
    bound = experts - 1 + ceil_div(slots - experts + 1, height)
    # The smaller of the two. `min` would tie a compiled graph to one side, and so would `sym_min` once it is cached.
    return (slots + bound - abs(slots - bound)) // 2


def padded_map_length(n_slots: int, experts: int) -> int:
    """Each map starts on 16 bytes whatever its length, or kernels that read it would be compiled again.

    The padding is at least 2, as `torch.compile` would make other graphs for sizes of 0 and 1.
    """
    return (most_tiles(n_slots, experts, HEIGHTS[0]) + 5) // 4 * 4


def allocate_tables(hist: torch.Tensor, n_slots: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    experts = hist.shape[0]
    tile_maps = hist.new_empty(len(HEIGHTS) * padded_map_length(n_slots, experts))
    return hist.new_empty(experts + 1), hist.new_empty(len(HEIGHTS), experts + 1), tile_maps


def allocate(scores: torch.Tensor, n_slots: int, experts: int) -> Outputs:
    hist = scores.new_empty(experts, dtype=torch.int32)
    gates, slots, positions = scores.new_empty(n_slots), hist.new_empty(n_slots), hist.new_empty(n_slots)
    return Outputs(gates, slots, positions, hist, *allocate_tables(hist, n_slots))


def assemble_expt_data(tables: Sequence[torch.Tensor], n_slots: int, busiest: int) -> ExptData:
    """`tables` is `Outputs` from `hist` on. `busiest` is the most slots that one expert could have."""
    hist, offsets, tile_offsets, tile_maps = tables
    length = most_tiles(n_slots, hist.shape[0], HEIGHTS[0])
    pieces = tile_maps.split_with_sizes([length, tile_maps.numel() // len(HEIGHTS) - length] * len(HEIGHTS))
    maps = zip(HEIGHTS, pieces[::2], strict=True)
    return ExptData(
        hist,
        offsets,
        dict(zip(HEIGHTS, tile_offsets.unbind(), strict=True)),
        {height: tile_map for height, tile_map in maps if busiest <= height * MOST_TILES_PER_EXPERT},
    )


def assemble(outputs: Sequence[torch.Tensor], k: int, busiest: int) -> Routed:
    gates, slots, positions, hist = outputs[:4]
    data = RoutingData(gates, hist, hist.shape[0], k, assemble_expt_data(outputs[3:], gates.shape[0], busiest))
    return data, GatherIndx(slots, positions), ScatterIndx(positions, slots)
