"""Launches attention with one config."""

import math

import torch

from tiletune.compat.direct_launch import launcher_for
from tiletune.compat.environment import interpreting
from tiletune.compat.sole_launch import has_warp_groups, sole_launcher_for
from tiletune.core.sizes import ceil_div
from tiletune.core.values import Config
from tiletune.kernels.attention.kernel import attend, clear_margins
from tiletune.kernels.attention.keys import key_sources
from tiletune.kernels.attention.request import Request
from tiletune.kernels.attention.scheduling import schedule_for
from tiletune.kernels.shared.descriptors import has_tma

_MARGIN_CHUNK, _MARGIN_PROGRAMS = 8192, 128
# A hidden score is -inf, which a scale of zero would turn into NaN.
_SMALLEST_SCALE = 1e-37


def launch_attention(config: Config, request: Request) -> torch.Tensor:
    """No size is zero."""
    out = request.q.new_empty(request.q.shape)
    views = [(each if out.ndim == 4 else each[None]).transpose(1, 2) for each in (*request[:3], out)]
    scale = max(abs(request.scale) * math.log2(math.e), _SMALLEST_SCALE)
    if config.get("SPECIALISE") and request.scale >= 0 and has_warp_groups(out.device):
        from tiletune.kernels.attention.specialised_launcher import launch_specialised

        if launch_specialised(config, request, views, scale):
            return out
    launch = (sole_launcher_for if request.cu_seqlens is None else launcher_for)(out.device)
    (_, heads, rows, depth), k, v = views[0].shape, views[1], views[2]
    cu_seqlens, seqused, layout = (None if each is None else each.contiguous() for each in request[5:8])
    if cu_seqlens is not None:
        programs = min(ceil_div(out.numel(), _MARGIN_CHUNK), _MARGIN_PROGRAMS)
        launch(clear_margins, programs, (out, cu_seqlens, request.batch(), rows, heads * depth), (_MARGIN_CHUNK,), 4)

    group, tile_n, tma = heads // k.shape[1], config["TILE_N"], config["TMA"] and has_tma(out.device)
    sources, form = key_sources(k, v, tile_n, tma, cu_seqlens is not None or seqused is not None)
    packed = group if config["PACK"] else 1
    schedule = schedule_for(config, request, packed)
    tensors = views[0], *sources, (k, v) if request.causal else None, out, cu_seqlens, seqused, layout
    sizes = *((0, 0) if layout is None else layout.shape[:2]), rows
    options = depth, group, packed, request.causal, request.scale < 0, request.block
    upcast = out.dtype == torch.bfloat16 and interpreting()
    launch(
        attend,
        schedule.programs,
        (*tensors, *sizes, scale, tuple(view.stride() for view in views), schedule.state),
        (*options, config["TILE_M"], tile_n, form, upcast, config["num_stages"]),
        config["num_warps"],
    )
    return out
