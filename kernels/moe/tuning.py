"""The MoE layer's tuning declaration."""

import math
import statistics

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core.errors import BadInput
from tiletune.core.grids import Grid
from tiletune.core.servers.configs import TOKENS as SERVERS_TOKENS
from tiletune.core.spaces.moe import SPACE
from tiletune.core.spaces.moe_tilings import MXFP4_BLOCK, PARTS, UNQUANTISED, WEIGHT_FORMATS
from tiletune.core.spaces.shapes import check_moe
from tiletune.core.values import Shape
from tiletune.kernels.moe.launcher import launch_experts
from tiletune.kernels.moe.quantised.inputs import draw_gates, draw_weights, fp8_step
from tiletune.kernels.moe.quantised.launcher import lacking_hardware
from tiletune.kernels.moe.reference import experts_fp32
from tiletune.kernels.moe.request import ACTIVATIONS, Request, checked_request
from tiletune.kernels.routing.outputs import MOST_EXPERTS
from tiletune.kernels.routing.request import MOST_PICKS
from tiletune.kernels.shared.arguments import DTYPE_AXIS, DTYPES, ROUNDING

# Some experts are several times as popular as others, as in trained routers.
_SKEW = 0.5
# Of the sum over the experts' popularities.
_STEPS = 256
_TOKENS = (1, 32, 512, 8192)
# For each weight, with its share of a scale.
_WEIGHT_BYTES = {"fp8_block": 1.0, "mxfp4": 0.5 + 1 / MXFP4_BLOCK}


def _all_experts(shape: Shape) -> int:
    return round(float(shape["experts"] / shape["local_share"]))


def _rows(shape: Shape) -> int:
    """Of one expert's first weight."""
    return int(shape["width"] * (1 if shape["activation"] == "relu2" else 2))


def deviations(shape: Shape) -> tuple[float, float]:
    """Of the two weights. They keep results below 1, which gives the absolute tolerance its meaning."""
    return 1 / math.sqrt(max(shape["hidden"], 64)), 1 / math.sqrt(max(shape["width"], 64) * 2)


def require_hardware(shape: Shape, device: torch.device) -> None:
    if device.type == "cuda" and (cause := lacking_hardware(shape["weights"], device)):
        raise BadInput(cause)


def _make_inputs(shape: Shape, device: torch.device) -> list[Request]:
    require_hardware(shape, device)
    tokens, hidden, width, experts = shape["tokens"], shape["hidden"], shape["width"], shape["experts"]
    dtype, activation, ids = DTYPES[shape["dtype"]], shape["activation"], max(_all_experts(shape), shape["topk"])

    def weights(rows: int, columns: int, deviation: float) -> torch.Tensor:
        stored = (columns, rows) if shape["transposed"] else (rows, columns)
        drawn = torch.empty(experts, *stored, dtype=dtype, device=device).normal_(0, deviation)
        return drawn.mT if shape["transposed"] else drawn

    logits = torch.randn(tokens, ids, device=device) + _SKEW * torch.randn(ids, device=device)
    # With no local pick, any config would pass.
    logits[0, 0] = logits[0].max() + 0.1
    top, picks = logits.topk(shape["topk"])
    local = torch.arange(ids, dtype=torch.int32, device=device)
    biased, (first, second) = activation == "gpt_oss", deviations(shape)
    if shape["weights"] == UNQUANTISED:
        stored = {"w1": weights(_rows(shape), hidden, first), "w2": weights(hidden, width, second)}
    else:
        stored = draw_weights(shape, (first, second), biased, device)
    x, w1, w2 = torch.randn(tokens, hidden, dtype=dtype, device=device), stored["w1"], stored["w2"]
    b1, b2 = (torch.randn(w.shape[:2], dtype=dtype, device=device) / 8 if biased else None for w in (w1, w2))
    gates = draw_gates(tokens, shape["topk"], device) if shape["weights"] == "fp8_block" else top.softmax(1)
    request = checked_request(
        x, w1, w2, gates, picks.int(), activation=activation, interleaved=biased, b1=b1, b2=b2,
        weights=shape["weights"], w1_scale=stored.get("w1_scale"), w2_scale=stored.get("w2_scale"),
        expert_map=local.where(local < experts, -1) if ids > experts else None,
        limit=2.0 if activation == "silu_step" else None,
    )  # fmt: skip
    return [request]


def _tolerance(shape: Shape) -> Tolerance:
    # Each product's result is rounded to the dtype. In fp32 only the order of the sums differs.
    unit = ROUNDING[shape["dtype"]] + 1e-5
    step = fp8_step(shape["topk"], deviations(shape)[1]) if shape["weights"] == "fp8_block" else 0
    return Tolerance(atol=(unit + step) * (2 if shape["activation"] in ("relu2", "gpt_oss") else 1), rtol=unit)


def _local_slots(shape: Shape) -> float:
    return float(max(1, shape["tokens"] * shape["topk"] * shape["local_share"]))


def _active_share(shape: Shape) -> float:
    """Of the experts that get a token. Skewed picks reach fewer than even ones would."""
    if (picked := shape["topk"] / _all_experts(shape)) >= 1:
        return 1.0
    normal = statistics.NormalDist()
    threshold = math.hypot(1, _SKEW) * normal.inv_cdf(1 - picked)
    favours = (_SKEW * normal.inv_cdf((step + 0.5) / _STEPS) for step in range(_STEPS))
    return 1 - statistics.fmean(normal.cdf(threshold - favour) ** shape["tokens"] for favour in favours)


def _bytes(shape: Shape) -> float:
    active = shape["experts"] * _active_share(shape)
    itemsize = DTYPES[shape["dtype"]].itemsize
    weights = max(1, active) * (_rows(shape) + shape["width"]) * _WEIGHT_BYTES.get(shape["weights"], itemsize)
    return float((weights + 2 * shape["tokens"] * itemsize) * shape["hidden"])


def _layer(hidden: int, width: int, experts: int, topk: int, activation: str = "silu") -> Grid:
    sizes = {"hidden": [hidden], "width": [width], "experts": [experts], "topk": [topk]}
    return {"tokens": _TOKENS, **sizes, "dtype": ["bfloat16"], "activation": [activation]}


def _quantised(layer: Grid, weights: str) -> Grid:
    return {**layer, "tokens": [1, 2, 4, 32, 128, 512, 2048, 8192], "weights": [weights]}


_QWEN3, _DEEPSEEK_TP8, _MIXTRAL_TP2 = _layer(2048, 768, 128, 8), _layer(7168, 256, 256, 8), _layer(4096, 7168, 8, 2)
_GPT_OSS = _layer(2880, 2880, 32, 4, "gpt_oss")
_DEEPSEEK_EP8 = {**_layer(7168, 2048, 32, 8), "local_share": [1 / 8]}

MOE = register(
    Tunable(
        name="moe",
        summary="The experts of an MoE layer: two grouped products, the activation between them, and the sum",
        axes=[
            Axis("tokens", ranged=True, bucketed=True),
            Axis("hidden", ranged=True),
            Axis("width", ranged=True),
            Axis("experts", maximum=MOST_EXPERTS),
            Axis("topk", maximum=MOST_PICKS),
            DTYPE_AXIS,
            Axis("activation", "text", default="silu", choices=ACTIVATIONS),
            Axis("local_share", "float", ranged=True, bucketed=True, default=1.0, maximum=1.0),
            Axis("transposed", "bool", default=False),
            Axis("weights", "text", default=UNQUANTISED, choices=WEIGHT_FORMATS),
        ],
        check_shape=check_moe,
        interchangeable_dtypes=[("float16", "bfloat16")],
        space=SPACE.grids,
        parts=PARTS,
        constraint=SPACE.constraint,
        default=SPACE.default,
        make_inputs=_make_inputs,
        launch=launch_experts,
        reference=experts_fp32,
        tolerance=_tolerance,
        bytes=_bytes,
        flops=lambda shape: 2 * _local_slots(shape) * shape["hidden"] * (_rows(shape) + shape["width"]),
        suites={
            "tiny": [{**_layer(64, 32, 4, 2), "tokens": [1, 16], "dtype": ["float32"]}],
            "starter": [{**_QWEN3, "tokens": [1, 512]}],
            "qwen3-moe": [{**_QWEN3, "tokens": [*SERVERS_TOKENS, 8192]}],
            "qwen3.5-moe": [_layer(2048, 512, 256, 8)],
            "deepseek-v3": [_DEEPSEEK_TP8],
            "mixtral": [_MIXTRAL_TP2, _layer(4096, 14336, 8, 2)],
            "granite": [_layer(1024, 512, 32, 8)],
            "llama-4-scout": [_layer(5120, 8192, 16, 1)],
            "nemotron-3-nano": [_layer(2688, 1856, 128, 6, "relu2")],
            "gpt-oss": [_GPT_OSS],
            "deepseek-v3-fp8": [_quantised(_DEEPSEEK_TP8, "fp8_block"), {**_DEEPSEEK_EP8, "weights": ["fp8_block"]}],
            "qwen3-moe-fp8": [_quantised(_QWEN3, "fp8_block")],
            "gpt-oss-mxfp4": [_quantised(_GPT_OSS, "mxfp4")],
            "benchmark": [_QWEN3, _layer(2880, 2880, 32, 4), _MIXTRAL_TP2, _DEEPSEEK_TP8],
        },
    )
)
