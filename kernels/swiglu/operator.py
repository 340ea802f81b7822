"""The public SwiGLU function."""

from typing import TYPE_CHECKING

import torch

from tiletune.client.runtime import launch
from tiletune.core.values import Config
from tiletune.kernels.common import DTYPE_NAMES, check_input, check_same_device, on_device_of
from tiletune.kernels.swiglu.precision import PrecisionConfig
from tiletune.kernels.swiglu.tuning import SWIGLU

if TYPE_CHECKING:
    from tiletune.kernels.routing import RoutingData


def swiglu(
    a: torch.Tensor,
    alpha: float,
    precision_config: PrecisionConfig,
    routing_data: "RoutingData | None" = None,
    *,
    config: Config | None = None,
) -> torch.Tensor:
    """Maps [..., 2n] to [..., n]: g * sigmoid(alpha * g) * (u + 1), with g the even columns and u the odd ones.

    With `routing_data`, only the rows that it routed are computed; later rows are unspecified.
    """
    check_input("a", a)
    if a.ndim == 0 or a.shape[-1] % 2:
        raise ValueError(f"a has shape {tuple(a.shape)}, but its width, the last dimension, must be even")
    limit = None if precision_config.limit is None else float(precision_config.limit)
    if limit is not None and not limit >= 0:
        raise ValueError(f"limit must be None or at least 0, not {limit}")
    width = a.shape[-1]
    if a.numel() == 0:
        return a.new_empty((*a.shape[:-1], width // 2))
    rows = None if routing_data is None else _routed_rows(routing_data, a.device)
    shape = {"rows": a.numel() // width, "width": width, "dtype": DTYPE_NAMES[a.dtype]}
    if not a.is_contiguous() or a.data_ptr() % (2 * a.element_size()):
        a = a.clone(memory_format=torch.contiguous_format)
    with on_device_of(a):
        out: torch.Tensor = launch(SWIGLU, shape, a.device, config, a, float(alpha), limit, rows)
    return out


def _routed_rows(routing_data: "RoutingData", device: torch.device) -> torch.Tensor:
    offsets = None if routing_data.expt_data is None else routing_data.expt_data.token_offs_raw
    if offsets is None:
        raise ValueError("routing_data has no expt_data.token_offs_raw to read the number of rows from")
    check_same_device("routing_data", offsets, device)
    return offsets[routing_data.n_expts_tot]
