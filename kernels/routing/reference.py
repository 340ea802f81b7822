"""Routing in plain PyTorch, on any device. Autograd gives its gradients."""

import torch

from tiletune.kernels.routing.outputs import (
    HEIGHTS,
    ExptData,
    Outputs,
    Routed,
    assemble,
    assemble_expt_data,
    padded_map_length,
)
from tiletune.kernels.routing.request import Request, logits_request


def compute_expt_data_torch(expt_hist: torch.Tensor | None, n_expts_tot: int, n_gates: int) -> ExptData:
    if expt_hist is None:
        return ExptData(None, None, None, None)
    return assemble_expt_data(_tables(expt_hist[:n_expts_tot].long(), n_gates), n_gates, busiest=n_gates)


def routing_torch(
    logits: torch.Tensor,
    n_expts_act: int,
    sm_first: bool = False,
    expt_indx: torch.Tensor | None = None,
    simulated_ep: int = 1,
    n_rows: torch.Tensor | int | None = None,
) -> Routed:
    request = logits_request(logits, n_expts_act, sm_first, expt_indx, simulated_ep, n_rows)
    return assemble(route_torch(request), request.k, request.busiest())


def route_torch(request: Request) -> Outputs:
    logits, given, n_rows, row_limit, experts, n_kept, k, weighting = request
    if weighting == "given" and given is not None:
        return _sort_picks(logits, given, experts)
    rows, softmax_first = torch.arange(len(logits), device=logits.device)[:, None], weighting == "softmax_first"
    live = rows < (row_limit if n_rows is None else n_rows.reshape(()))
    # A NaN in an ignored row must not reach the gradient.
    values = logits.masked_fill(~live, 0).float()
    ids = _top_ids(values, k) if given is None else given.long()
    if softmax_first:
        values = values.softmax(dim=1).to(logits.dtype).float()
    valid = (ids >= 0) & (ids < experts)
    weights = values.gather(1, ids.clamp(0, experts - 1)).masked_fill(~valid, -torch.inf)
    if not softmax_first:
        weights = weights.softmax(dim=1)

    kept = live & valid & (ids < n_kept)
    ids = torch.where(kept, ids, -1)
    if n_kept < experts:
        survivors_first = (~kept).int().argsort(dim=1, stable=True)
        ids, weights = ids.gather(1, survivors_first), weights.gather(1, survivors_first)
    return _sort_picks(weights.to(logits.dtype), ids, n_kept)


def _sort_picks(weights: torch.Tensor, ids: torch.Tensor, experts: int) -> Outputs:
    ids = ids.long().flatten()
    ids = torch.where((ids >= 0) & (ids < experts), ids, experts)
    order = ids.argsort(stable=True)
    used = ids[order] < experts
    gates = torch.where(used, weights.flatten()[order], 0)
    slots = torch.where(used, order, -1).int()
    positions = torch.where(ids < experts, order.argsort(), -1).int()
    return Outputs(gates, slots, positions, *_tables(ids.bincount(minlength=experts + 1)[:experts], len(ids)))


def _top_ids(values: torch.Tensor, k: int) -> torch.Tensor:
    # torch sorts NaN last, so negating ranks it lowest. Adding zero turns -0 into +0.
    descending = torch.where(values.isnan(), torch.nan, -values + 0.0).argsort(dim=1, stable=True)
    return descending[:, :k].sort(dim=1).values


def _tables(hist: torch.Tensor, n_slots: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    tile_counts = [(hist + height - 1) // height for height in HEIGHTS]
    tile_offsets = torch.stack([_running_totals(tiles) for tiles in tile_counts])
    tile_maps = hist.new_full((len(HEIGHTS), padded_map_length(n_slots, len(hist))), -1)
    for tile_map, tiles, offsets in zip(tile_maps, tile_counts, tile_offsets, strict=True):
        owners = torch.repeat_interleave(tiles)
        numbers = torch.arange(len(owners), device=hist.device) - offsets[owners]
        tile_map[: len(owners)] = 65536 * numbers + owners
    return hist.int(), _running_totals(hist).int(), tile_offsets.int(), tile_maps.int().flatten()


def _running_totals(counts: torch.Tensor) -> torch.Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])
