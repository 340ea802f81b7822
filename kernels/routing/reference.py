"""Routing in plain PyTorch, on any device."""

import torch

from tiletune.kernels.routing.outputs import ExptData, Routed, assemble, assemble_expt_data, most_tiles, tile_heights


def compute_expt_data_torch(expt_hist: torch.Tensor | None, n_expts_tot: int, n_gates: int) -> ExptData:
    if expt_hist is None:
        return ExptData(None, None, None, None)
    return _expt_data(expt_hist[:n_expts_tot].long(), n_gates, busiest=n_gates)


def routing_torch(
    logits: torch.Tensor,
    n_expts_act: int,
    sm_first: bool = False,
    expt_indx: torch.Tensor | None = None,
    simulated_ep: int = 1,
    n_rows: torch.Tensor | int | None = None,
) -> Routed:
    (n_tokens, experts), k, device = logits.shape, n_expts_act, logits.device
    values = logits.float().softmax(dim=1).to(logits.dtype).float() if sm_first else logits.float()
    ids = _top_ids(values, k) if expt_indx is None else expt_indx.long()
    valid = (ids >= 0) & (ids < experts)
    weights = values.gather(1, ids.clamp(0, experts - 1)).masked_fill(~valid, -torch.inf)
    if not sm_first:
        weights = weights.softmax(dim=1)

    experts //= simulated_ep
    kept = valid & (ids < experts)
    if n_rows is not None:
        kept &= (torch.arange(n_tokens, device=device) < n_rows)[:, None]
    ids = torch.where(kept, ids, experts)
    if simulated_ep > 1:
        survivors_first = (~kept).int().argsort(dim=1, stable=True)
        ids, weights = ids.gather(1, survivors_first), weights.gather(1, survivors_first)

    ids = ids.flatten()
    order = ids.argsort(stable=True)
    used = ids[order] < experts
    gates = torch.where(used, weights.flatten()[order], 0).to(logits.dtype)
    slots = torch.where(used, order, -1).int()
    positions = torch.where(ids < experts, order.argsort(), -1).int()
    hist = ids.bincount(minlength=experts + 1)[:experts]
    busiest = n_tokens if expt_indx is None else n_tokens * k
    return assemble(gates, slots, positions, k, _expt_data(hist, n_tokens * k, busiest))


def _top_ids(values: torch.Tensor, k: int) -> torch.Tensor:
    # torch sorts NaN last, so negating ranks it lowest. Adding zero turns -0 into +0.
    descending = torch.where(values.isnan(), torch.nan, -values + 0.0).argsort(dim=1, stable=True)
    return descending[:, :k].sort(dim=1).values


def _expt_data(hist: torch.Tensor, n_slots: int, busiest: int) -> ExptData:
    heights = tile_heights()
    tile_counts = [(hist + height - 1) // height for height in heights]
    tile_offsets = torch.stack([_running_totals(tiles) for tiles in tile_counts])
    tile_maps = hist.new_full((len(heights), most_tiles(n_slots, len(hist), heights[0])), -1)
    for tile_map, tiles, offsets in zip(tile_maps, tile_counts, tile_offsets, strict=True):
        owners = torch.repeat_interleave(tiles)
        numbers = torch.arange(len(owners), device=hist.device) - offsets[owners]
        tile_map[: len(owners)] = 65536 * numbers + owners
    return assemble_expt_data(hist.int(), _running_totals(hist).int(), tile_offsets.int(), tile_maps.int(), busiest)


def _running_totals(counts: torch.Tensor) -> torch.Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])
