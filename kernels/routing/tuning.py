"""Routing's tuning declaration."""

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core.grids import Grid
from tiletune.core.values import Config, Shape
from tiletune.kernels.common import DTYPE_AXIS, DTYPES, ROUNDING, ceil_div, power_of_two_from
from tiletune.kernels.routing.launcher import launch_routing
from tiletune.kernels.routing.outputs import MOST_EXPERTS
from tiletune.kernels.routing.reference import routing_torch

MOST_PICKS = 64
MOST_SLOTS = 2**31 - 2**16

_WARPS = [1, 2, 4, 8, 16]
_BLOCKS: Grid = {"BLOCK": [1, 2, 4, 8, 16, 32, 64, 128], "num_warps": _WARPS, "PLACE_WARPS": [1, 2, 4, 8, 16]}
# Beyond this, tiles spill from registers and take long to compile.
_MOST_PER_THREAD = 128


def _check_shape(shape: Shape) -> None:
    if shape["topk"] > shape["experts"]:
        raise ValueError(f"topk={shape['topk']} must be at most experts={shape['experts']}")
    if shape["tokens"] * shape["topk"] > MOST_SLOTS:
        raise ValueError(f"tokens times topk must be at most {MOST_SLOTS}, as slots are int32")


def _constraint(config: Config, shape: Shape) -> bool:
    experts, picks = power_of_two_from(shape["experts"]), power_of_two_from(shape["topk"])
    tokens, capacity = power_of_two_from(shape["tokens"]), 32 * config["num_warps"] * _MOST_PER_THREAD
    if config["LAUNCHES"] == 1:
        return bool(tokens * picks * max(experts, tokens * picks) <= capacity)
    block = config["BLOCK"]
    fits = max(block * experts, (block * picks) ** 2) <= capacity and experts <= 32 * config["PLACE_WARPS"] * 64
    if config["LAUNCHES"] == 2:
        # Every block sums the counts of all blocks, which grows with the square of their number.
        return bool(fits and ceil_div(tokens, block) * experts <= 2**17)
    # A block has a count per expert, so small blocks of many tokens would need as much scratch as the logits.
    return bool(fits and (block >= min(8, 8192 // experts, 128 // picks) or tokens <= 1024))


def _default(shape: Shape) -> Config:
    experts, picks = power_of_two_from(shape["experts"]), power_of_two_from(shape["topk"])
    block = max(1, min(32, 8192 // experts, 128 // picks))
    warps = 4 if experts <= 4096 else 16
    one_launch: Config = {"LAUNCHES": 1, "num_warps": warps}
    if _constraint(one_launch, shape):
        return one_launch
    blocks: Config = {"BLOCK": block, "num_warps": warps, "PLACE_WARPS": warps}
    if ceil_div(power_of_two_from(shape["tokens"]), block) * experts <= 2**14:
        return {"LAUNCHES": 2, **blocks, "num_stages": 1}
    return {"LAUNCHES": 3, **blocks}


def _make_inputs(shape: Shape, device: torch.device) -> tuple[torch.Tensor, int, bool, None, int, int]:
    # Real routers favour some experts.
    logits = torch.randn(shape["tokens"], shape["experts"], device=device)
    logits += 0.75 * torch.randn(shape["experts"], device=device)
    if shape["sm_first"]:
        # On a grid, probabilities either tie or differ by more than any rounding, so the picks are well defined.
        logits = logits.mul_(16).round_().div_(16).clamp_(-3, 5)
    # An odd shape ends in a padding row, so that the check of a finalist covers unused positions too.
    n_rows = max(1, shape["tokens"] - shape["tokens"] % 2)
    return logits.to(DTYPES[shape["dtype"]]), shape["topk"], shape["sm_first"], None, 1, n_rows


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
        check_shape=_check_shape,
        space=[
            {"LAUNCHES": [1], "num_warps": _WARPS},
            {"LAUNCHES": [2], **_BLOCKS, "num_stages": [1, 3]},
            {"LAUNCHES": [3], **_BLOCKS},
        ],
        constraint=_constraint,
        default=_default,
        make_inputs=_make_inputs,
        launch=launch_routing,
        reference=routing_torch,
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
