"""The public SwiGLU function."""

from typing import TYPE_CHECKING

import torch

from tiletune.core.values import Config
from tiletune.kernels.swiglu.precision import PrecisionConfig
from tiletune.kernels.swiglu.registered import activate
from tiletune.kernels.swiglu.request import make_request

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
    out = activate(make_request(a, alpha, precision_config, routing_data), config)
    return out if out.dtype == a.dtype else out.view(a.dtype)
