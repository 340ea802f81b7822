"""Hands attention's tiles to a tile scheduler."""

from tiletune.core.sizes import ceil_div
from tiletune.core.values import Config
from tiletune.kernels.attention.request import Request
from tiletune.kernels.schedulers import Schedule, make_schedule
from tiletune.kernels.schedulers.schedule import remembered_schedule

# In one multiprocessor, with all the registers that a thread can have.
_WARPS_THAT_FIT = 8


def schedule_for(config: Config, request: Request, packed: int) -> Schedule:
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
