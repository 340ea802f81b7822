"""Sorts the slots by expert, and sums them by token again."""

import functools
from typing import Any

import torch

from tiletune.compat.direct_launch import launcher_for
from tiletune.core.sizes import ceil_div, power_of_two_from
from tiletune.core.spaces import routing
from tiletune.core.values import Config
from tiletune.kernels.moe.request import Request
from tiletune.kernels.moe.slots import map_experts, sum_picks
from tiletune.kernels.routing.launcher import launch_routing
from tiletune.kernels.routing.outputs import Outputs
from tiletune.kernels.routing.request import Request as RoutingRequest

_MAP_BLOCK = 256
_SUM_BLOCK = 1024
_ONE_LAUNCH: Config = {"LAUNCHES": 1, "num_warps": 4}


def local_ids(request: Request) -> torch.Tensor:
    """Contiguous. Those outside the local experts' range stand for dropped picks."""
    ids, expert_map = request.topk_ids.contiguous(), request.expert_map
    if expert_map is None:
        return ids
    local, count = expert_map.new_empty(ids.shape), ids.numel()
    arguments = ids, expert_map.contiguous(), local, count, len(expert_map)
    launcher_for(ids.device)(map_experts, ceil_div(count, _MAP_BLOCK), arguments, (_MAP_BLOCK,), 4)
    return local


def sort_slots(gates: torch.Tensor, ids: torch.Tensor, experts: int) -> Outputs:
    tokens, topk = ids.shape
    config = _sort_config(power_of_two_from(tokens), experts, topk)
    return launch_routing(config, RoutingRequest(gates, ids, None, tokens, experts, experts, topk, "given"))


@functools.lru_cache(maxsize=1024)
def _sort_config(tokens: int, experts: int, topk: int) -> Config:
    # Routing's default, and not its winner, so that a winner of the layer stands for all of its launches.
    shape = {"tokens": tokens, "experts": experts, "topk": topk, "dtype": "bfloat16"}
    default = routing.SPACE.default(shape)
    # With no logits to rank, one launch is the faster for more tokens than in routing.
    is_few = tokens * topk <= 256 and routing.SPACE.constraint(_ONE_LAUNCH, shape)
    return _ONE_LAUNCH if is_few and default["LAUNCHES"] > 1 else default


def launch_sum(
    rows: torch.Tensor, bias: tuple[Any, ...], picks: tuple[Any, ...], scale: float, out: torch.Tensor
) -> None:
    tokens, hidden = out.shape
    arguments = rows, bias, picks, scale, (out, out.stride()), hidden
    programs, topk = tokens * ceil_div(hidden, _SUM_BLOCK), picks[0].shape[1]
    launcher_for(out.device)(sum_picks, programs, arguments, (topk, _SUM_BLOCK), 4)
