"""Launches the products of the vector kinds. `picks` is as their kernels take it."""

from typing import Any

import torch

from tiletune.compat.direct_launch import launcher_for
from tiletune.core.sizes import ceil_div, power_of_two_from
from tiletune.core.spaces.moe_tilings import Tiling
from tiletune.kernels.moe.grouped import in_halves, with_strides
from tiletune.kernels.moe.quantised.formats import as_read
from tiletune.kernels.moe.quantised.vectors import scaled_first_by_slot, scaled_second_by_token
from tiletune.kernels.moe.request import Request
from tiletune.kernels.moe.vectors import first_by_slot, second_by_token


def launch_by_slot(tiling: Tiling, request: Request, picks: tuple[Any, ...]) -> torch.Tensor:
    """The first product. Gives a row for each slot, or for each position if `picks` has those."""
    x, halves, (experts, hidden, width) = request.x, request.halves(), request.sizes()
    slots, topk, launch = picks[0].numel(), picks[0].shape[1], launcher_for(x.device)
    values, programs = x.new_empty(slots, width), slots * ceil_div(width, tiling.n // halves)
    bias, numbers = with_strides(in_halves(request.b1, request)), (request.alpha, request.limit)
    rest = bias, picks, numbers, values, width, hidden, experts, topk
    finish = halves, request.activation, request.weights_on_input
    if request.w1_scale is None:
        operands = with_strides(x), with_strides(in_halves(request.w1, request)), *rest
        launch(first_by_slot, programs, operands, (tiling.n, tiling.k, tiling.stages, *finish), tiling.warps)
        return values
    (w1, scales), (sharing, *runs) = _as_bytes(request.w1, request.w1_scale), _scaling(request)
    is_paired = request.interleaved and sharing > 1  # Both halves then lie in each block.
    halved = scales[:, None].expand(-1, 2, -1, -1) if is_paired else in_halves(scales, request)
    scaled = with_strides(x), with_strides(in_halves(w1, request)), with_strides(halved), *rest
    sharing //= 2 if is_paired else 1
    launch(scaled_first_by_slot, programs, scaled, (tiling.n, tiling.k, *finish, sharing, *runs), tiling.warps)
    return values


def launch_by_token(
    tiling: Tiling,
    request: Request,
    values: torch.Tensor,
    bias: tuple[Any, ...],
    picks: tuple[Any, ...],
    out: torch.Tensor,
) -> None:
    """The second product, and the sum."""
    (tokens, topk), (experts, hidden, width) = picks[0].shape, request.sizes()
    programs, launch = tokens * ceil_div(hidden, tiling.n), launcher_for(out.device)
    rest = bias, picks, request.scale, with_strides(out), width, hidden, experts, topk
    constants = tiling.n, tiling.k, power_of_two_from(topk), request.weights_on_input
    if request.w2_scale is None:
        launch(second_by_token, programs, (values, with_strides(request.w2[:, None]), *rest), constants, tiling.warps)
    else:
        stored = (with_strides(each[:, None]) for each in _as_bytes(request.w2, request.w2_scale))
        launch(scaled_second_by_token, programs, (values, *stored, *rest), constants + _scaling(request), tiling.warps)


def _as_bytes(stored: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    stored, scales = as_read(stored, scales)
    return stored.view(torch.uint8) if stored.dtype == torch.int32 else stored, scales


def _scaling(request: Request) -> tuple[int, int, bool]:
    """How many rows and columns share a scale, and whether those of the inputs are powers of two."""
    return request.block if request.weights == "fp8_block" else 1, request.block, request.power_of_two_scales
