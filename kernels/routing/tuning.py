"""Routing's tuning declaration."""

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core.grids import Grid
from tiletune.core.values import Config, Shape
from tiletune.kernels.common import DTYPE_AXIS, DTYPES, ROUNDING, ceil_div, power_of_two_from
from tiletune.kernels.routing.launcher import launch_routing
from tiletune.kernels.routing.outputs import MOST_EXPERTS
from tiletune.kernels.routing.reference import route_torch
from tiletune.kernels.routing.request import MOST_PICKS, MOST_SLOTS, Request, logits_request

_WARPS = [1, 2, 4, 8, 16]
_BLOCKS: Grid = {"BLOCK": [2, 4, 8, 16, 32, 64, 128, 256], "num_warps": _WARPS, "PLACE_WARPS": _WARPS}


def _check_shape(shape: Shape) -> None:
    if shape["topk"] > shape["experts"]:
        raise ValueError(f"topk={shape['topk']} must be at most experts={shape['experts']}")
    if shape["tokens"] * shape["topk"] > MOST_SLOTS:
        raise ValueError(f"tokens times topk must be at most {MOST_SLOTS}, as slots are int32")


def _padded(shape: Shape) -> tuple[int, int, int]:
    return power_of_two_from(shape["tokens"]), power_of_two_from(shape["experts"]), power_of_two_from(shape["topk"])


def _can_pick(shape: Shape, block: int, warps: int) -> bool:
    """Larger tiles spill from registers and take long to compile, and smaller ones leave threads idle."""
    _, experts, picks = _padded(shape)
    threads, logits, table = 32 * warps, block * experts, ceil_div(block * picks, 32) * experts
    most_keys = 64 if shape["dtype"] == "float32" else 128
    fits = logits <= threads * most_keys and block * picks <= threads * 4 and table <= min(threads * 32, 8192)
    return fits and (warps == 1 or logits >= 4 * threads)


def _constraint(config: Config, shape: Shape) -> bool:
    tokens, experts, picks = _padded(shape)
    if config["LAUNCHES"] == 1:
        return _can_pick(shape, tokens, config["num_warps"])
    block, threads = config["BLOCK"], 32 * config["PLACE_WARPS"]
    slots, counts = block * picks, ceil_div(tokens, block) * experts
    if block >= tokens or not _can_pick(shape, block, config["num_warps"]) or max(slots, experts // 4) > threads * 4:
        return False
    # Small blocks would make the count matrix take more than two bits per logit.
    is_lean = counts * (2 if config["LAUNCHES"] == 2 else 4) <= max(8192, tokens * experts // 4)
    if config["LAUNCHES"] == 2:
        # Every block sums the counts of all blocks, in 16 bits.
        is_quick = counts <= min(threads * 128, 2**14) and threads <= max(32, slots, counts // 8)
        return bool(is_lean and is_quick and tokens * picks <= 2**16)
    pays_to_sort = tokens * picks >= 2**16 and slots >= 32
    return bool(
        is_lean and counts >= 1024 and threads <= max(32, slots, experts) and (pays_to_sort or not config["SORT"])
    )


def _default(shape: Shape) -> Config:
    """Follows the winners on the H200."""
    tokens, experts, picks = _padded(shape)
    if tokens * experts <= 4096 and tokens * picks <= 128:
        return {"LAUNCHES": 1, "num_warps": max(1, tokens * experts // 1024, tokens * picks // 64)}
    block = min(max(8, tokens // 32), max(32, 2048 // experts))
    block = max(1, min(block, 8192 // experts, 256 // picks, 2**16 // (experts * picks)))
    warps = 16 if experts > 4096 else min(4, max(1, block * experts // 128))
    config: Config = {"LAUNCHES": 3, "BLOCK": block, "num_warps": warps, "PLACE_WARPS": warps, "SORT": False}
    if ceil_div(tokens, block) * experts <= 2**12 and tokens * picks <= 2**16:
        config = {"LAUNCHES": 2, "BLOCK": block, "num_warps": warps, "PLACE_WARPS": 2 if experts <= 128 else warps}
    # Small blocks leave too little for so many threads to place.
    return config if _constraint(config, shape) or experts > 128 else config | {"PLACE_WARPS": 1}


def _make_inputs(shape: Shape, device: torch.device) -> list[Request]:
    # Real routers favour some experts.
    logits = torch.randn(shape["tokens"], shape["experts"], device=device)
    logits += 0.75 * torch.randn(shape["experts"], device=device)
    if shape["sm_first"]:
        # On a grid, probabilities either tie or differ by more than any rounding, so the picks are well defined.
        logits = logits.mul_(16).round_().div_(16).clamp_(-3, 5)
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
        check_shape=_check_shape,
        space=[
            {"LAUNCHES": [1], "num_warps": _WARPS},
            {"LAUNCHES": [2], **_BLOCKS},
            {"LAUNCHES": [3], **_BLOCKS, "SORT": [False, True]},
        ],
        constraint=_constraint,
        default=_default,
        make_inputs=_make_inputs,
        launch=launch_routing,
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
