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
from tiletune.kernels.schedulers import Schedule, make_schedule
from tiletune.kernels.schedulers.schedule import remembered_schedule
from tiletune.kernels.shared.descriptors import has_tma, source_of
from tiletune.kernels.shared.tile_io import DESCRIPTOR

_MARGIN_CHUNK, _MARGIN_PROGRAMS = 8192, 128
# In one multiprocessor, with all the registers that a thread can have.
_WARPS_THAT_FIT = 8
# A hidden score is -inf, which a scale of zero would turn into NaN.
_SMALLEST_SCALE = 1e-37


def launch_attention(config: Config, request: Request) -> torch.Tensor:
    """No size is zero."""
    out = request.q.new_empty(request.q.shape)
    views = [(each if out.ndim == 4 else each[None]).transpose(1, 2) for each in (*request[:3], out)]
    scale = max(abs(request.scale) * math.log2(math.e), _SMALLEST_SCALE)
    if config.get("SPECIALISE") and _launch_specialised(config, request, views, scale):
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
    schedule = _schedule(config, request, packed)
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


def _launch_specialised(config: Config, request: Request, views: list[torch.Tensor], scale: float) -> bool:
    """False if it cannot run here. The config's other keys then serve the plain kernel."""
    if request.scale < 0 or not has_warp_groups(request.q.device):
        return False
    from tiletune.kernels.attention.specialised import attend_in_groups
    from tiletune.kernels.shared.warp_groups import boxes_of

    (_, heads, rows, depth), strip, tile_n = views[0].shape, config["TILE_M"] // 2, config["TILE_N"]
    heights = strip, tile_n, tile_n, strip
    sources = [source_of(view, height, depth, True) for view, height in zip(views, heights, strict=True)]
    if any(form != DESCRIPTOR.value for _, form in sources):
        return False
    schedule = _schedule(config | {"schedule": "persistent_lpt"}, request, 1)
    tensors = (tuple(views), tuple(view.stride() for view in views)) if request.causal else None
    sole_launcher_for(request.q.device)(
        attend_in_groups,
        schedule.programs,
        (*(boxes_of(source) for source, _ in sources), tensors, schedule.state, rows, scale),
        (heads // views[1].shape[1], request.causal, config["num_stages"]),
        4,
    )
    return True


def _schedule(config: Config, request: Request, packed: int) -> Schedule:
    """Rows past `seqused` are scheduled too, as they must be zeroed."""
    (rows, heads, depth), batch = request.q.shape[-3:], request.batch()
    # Query heads that share their keys take no more of the cache than one.
    sharing = heads // request.k.shape[-2] // packed
    return (remembered_schedule if request.cu_seqlens is None else make_schedule)(
        config["schedule"],
        request.q.device,
        num_block=ceil_div(rows * packed, config["TILE_M"]),
        num_head=heads // packed,
        num_batch=batch,
        seqlen_k=(rows if request.cu_seqlens is None else rows // batch) // sharing,
        headdim=depth,
        element_size=request.q.element_size(),
        tile_shape_mn=(config["TILE_M"], config["TILE_N"]),
        cu_seqlens=request.cu_seqlens,
        total_q=rows,
        qhead_per_kvhead=packed,
        programs_per_sm=_WARPS_THAT_FIT // config["num_warps"],
    )
