"""Launches the kernels of the experts, as a config says. There is at least one token."""

import torch

from tiletune.core.spaces.moe_tilings import UNQUANTISED, VECTOR_KINDS, Tiling, tiling_of
from tiletune.core.values import Config
from tiletune.kernels.moe.grouped import Epilogue, first_operands, launch_grouped, with_strides
from tiletune.kernels.moe.grouping import launch_sum, local_ids, sort_slots
from tiletune.kernels.moe.quantised.launcher import Prepared, launch_first, launch_second
from tiletune.kernels.moe.request import Request
from tiletune.kernels.moe.vector_launcher import launch_by_slot, launch_by_token
from tiletune.kernels.routing.outputs import Outputs


def launch_experts(config: Config, request: Request, out: torch.Tensor | None = None) -> torch.Tensor:
    """`out` may be x, which only the last kernel writes to."""
    up, down = tiling_of(config, "up"), tiling_of(config, "down")
    out = request.x.new_empty(request.x.shape) if out is None else out
    ids, gates = local_ids(request), request.topk_weights.contiguous()
    by_slot, by_token = up.kind in VECTOR_KINDS, down.kind in VECTOR_KINDS
    order = None if by_slot and by_token else sort_slots(gates, ids, len(request.w1))
    picks = ids, gates, None if order is None else order.positions
    b2 = with_strides(None if request.b2 is None else request.b2[:, None])
    values: torch.Tensor | Prepared
    if order is None or by_slot:
        values = launch_by_slot(up, request, picks)
    elif request.weights == UNQUANTISED:
        values = _first_grouped(up, request, order)
    else:
        values = launch_first(up, request, order, may_prepare=not by_token)
    if order is None or by_token:
        assert not isinstance(values, Prepared)
        launch_by_token(down, request, values, b2, picks, out)
        return out
    if request.weights == UNQUANTISED:
        assert not isinstance(values, Prepared)
        rows = launch_grouped(down, values, None, request.w2[:, None], order, Epilogue())
    else:
        rows = launch_second(down, request, values, order)
    launch_sum(rows, b2, (ids, None if request.weights_on_input else gates, order.positions), request.scale, out)
    return out


def _first_grouped(tiling: Tiling, request: Request, order: Outputs) -> torch.Tensor:
    # Where alternating rows are neighbours in memory, only a tile that holds both can be read in wide pieces.
    is_paired = request.interleaved and request.w1.stride(1) == 1
    (w1,), epilogue = first_operands(request, order, is_paired, request.w1)
    return launch_grouped(tiling, request.x, request.topk_ids.shape[1], w1, order, epilogue)
