"""Routing's tuning declaration."""

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core.grids import Grid
from tiletune.core.spaces.routing import SPACE
from tiletune.core.spaces.shapes import check_routing
from tiletune.core.values import Shape
from tiletune.kernels.routing.launcher import launch_alone
from tiletune.kernels.routing.outputs import MOST_EXPERTS
from tiletune.kernels.routing.reference import route_torch
from tiletune.kernels.routing.request import MOST_PICKS, Request, logits_request
from tiletune.kernels.shared.arguments import DTYPE_AXIS, DTYPES, ROUNDING


def _make_inputs(shape: Shape, device: torch.device) -> list[Request]:
    # Real routers favour some experts.
    logits = torch.randn(shape["tokens"], shape["experts"], device=device)
    logits += 0.75 * torch.randn(shape["experts"], device=device)
    # An odd shape ends in a padding row, so that the check of a finalist covers unused positions too.
    n_rows = max(1, shape["tokens"] - shape["tokens"] % 2)
    return [logits_request(logits.to(DTYPES[shape["dtype"]]), shape["topk"], shape["sm_first"], None, 1, n_rows)]


def _bytes(shape: Shape) -> float:
    size = DTYPES[shape["dtype"]].itemsize
    return float(shape["tokens"] * (shape["experts"] * size + shape["topk"] * (size + 8)))


def _suite(*experts: int, topk: int, tokens: tuple[int, ...] = (1, 16, 128, 1024, 8192, 65536)) -> list[Grid]:
    return [{"tokens": tokens, "experts": experts, "topk": [topk], "dtype": ["bfloat16"]}]


ROUTING = register(
    Tunable(
        name="routing",
        summary="Mixture-of-experts routing: top-k, weights and index tables",
        axes=[
            Axis("tokens", ranged=True, bucketed=True),
            Axis("experts", maximum=MOST_EXPERTS),
            Axis("topk", maximum=MOST_PICKS),
            DTYPE_AXIS,
            Axis("sm_first", "bool", default=False),
        ],
        check_shape=check_routing,
        interchangeable_dtypes=[("float16", "bfloat16")],
        space=SPACE.grids,
        constraint=SPACE.constraint,
        default=SPACE.default,
        make_inputs=_make_inputs,
        launch=launch_alone,
        reference=route_torch,
        tolerance=lambda shape: Tolerance(atol=1e-7, rtol=ROUNDING[shape["dtype"]] + 4e-6),
        bytes=_bytes,
        flops=lambda shape: shape["tokens"] * shape["experts"] * shape["topk"],
        # The router's matmul has just written the logits.
        cache="warm",
        suites={
            "tiny": [{"tokens": [4, 40], "experts": [8], "topk": [2], "dtype": ["float32"]}],
            "starter": _suite(128, topk=4, tokens=(16, 1024, 8192)),
            "gpt-oss": _suite(32, 128, topk=4),
            "qwen3-moe": _suite(128, topk=8),
            "deepseek-v3": _suite(256, topk=8),
            "mixtral": _suite(8, topk=2),
        },
    )
)
