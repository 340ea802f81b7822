"""What routing returns. Pick j of token t is *slot* t*k+j; a slot's rank by (expert, slot) is its *position*."""

from dataclasses import dataclass
from typing import TypeAlias

import torch

from tiletune.kernels.common import ceil_div

# A tile map packs the tile's number within its expert into the 15 bits above the expert's id.
MOST_TILES_PER_EXPERT = 1 << 15
MOST_EXPERTS = 32767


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


def tile_heights() -> tuple[int, ...]:
    return (16, 32, 64, 128, 256) if torch.version.hip else (16, 32, 64, 128)


def most_tiles(slots: int, experts: int, height: int) -> int:
    return slots if slots <= experts else experts - 1 + ceil_div(slots - experts + 1, height)


def assemble_expt_data(
    hist: torch.Tensor, offsets: torch.Tensor, tile_offsets: torch.Tensor, tile_maps: torch.Tensor, busiest: int
) -> ExptData:
    """The tile tables have a row per tile height. `busiest` is the most slots that one expert could have."""
    heights = tile_heights()
    maps = zip(heights, tile_maps.unbind(), strict=True)
    return ExptData(
        hist,
        offsets,
        dict(zip(heights, tile_offsets.unbind(), strict=True)),
        {height: tile_map for height, tile_map in maps if busiest <= height * MOST_TILES_PER_EXPERT},
    )


def assemble(gates: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor, k: int, expt_data: ExptData) -> Routed:
    assert expt_data.hist is not None
    data = RoutingData(gates, expt_data.hist, expt_data.hist.shape[0], k, expt_data)
    return data, GatherIndx(slots, positions), ScatterIndx(positions, slots)
