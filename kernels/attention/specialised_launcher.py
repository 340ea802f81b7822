"""Launches the warp-specialised kernel. Import it only where `has_warp_groups` holds."""

import torch

from tiletune.compat.sole_launch import sole_launcher_for
from tiletune.core.values import Config
from tiletune.kernels.attention.request import Request
from tiletune.kernels.attention.scheduling import schedule_for
from tiletune.kernels.attention.specialised import attend_in_groups
from tiletune.kernels.shared.warp_groups import boxes_of, is_flipped

_STRIP_ROWS = 64


def launch_specialised(config: Config, request: Request, views: list[torch.Tensor], scale: float) -> bool:
    """False if TMA cannot address the tensors. The config's other keys then serve the plain kernel."""
    (_, heads, rows, depth), strips, tile_n = views[0].shape, config.get("STRIPS", 2), config["TILE_N"]
    heights = _STRIP_ROWS, tile_n, tile_n, _STRIP_ROWS
    sources = [boxes_of(view, height, depth) for view, height in zip(views, heights, strict=True)]
    if not all(sources) or any(map(is_flipped, views)):
        return False
    schedule = schedule_for(config | {"schedule": "persistent_lpt", "TILE_M": strips * _STRIP_ROWS}, request, 1)
    tensors = (tuple(views), tuple(view.stride() for view in views)) if request.causal else None
    sole_launcher_for(request.q.device)(
        attend_in_groups,
        schedule.programs,
        (*sources, tensors, schedule.state, rows, scale),
        (heads // views[1].shape[1], request.causal, strips, config["num_stages"]),
        4,
    )
    return True
