"""SwiGLU's tuning declaration."""

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core.grids import Grid
from tiletune.core.values import Config, Shape
from tiletune.kernels.common import DTYPE_AXIS, DTYPES, ROUNDING
from tiletune.kernels.swiglu.kernel import launch_swiglu
from tiletune.kernels.swiglu.reference import swiglu_fp32

_TILES: Grid = {
    "BLOCK": [128, 256, 512, 1024, 2048, 4096, 8192],
    "STREAM": [False, True],
    "num_warps": [1, 2, 4, 8, 16],
}


def _constraint(config: Config, shape: Shape) -> bool:
    outputs_per_thread = config["BLOCK"] // (32 * config["num_warps"])
    return bool(2 <= outputs_per_thread <= 32 and config["num_stages"] <= config["STEPS"])


def _default(shape: Shape) -> Config:
    return {"BLOCK": 1024, "STREAM": False, "num_warps": 4, "STEPS": 1, "num_stages": 1}


def _make_inputs(shape: Shape, device: torch.device) -> tuple[torch.Tensor, float, float]:
    # Spread widely enough that some values reach the limit.
    a = torch.randn(shape["rows"], shape["width"], dtype=DTYPES[shape["dtype"]], device=device).mul_(4)
    return a, 1.702, 7.0


def _suite(*widths: int, rows: tuple[int, ...] = (4, 16, 128, 1024, 8192, 65536)) -> list[Grid]:
    return [{"rows": rows, "width": widths, "dtype": ["bfloat16"]}]


SWIGLU = register(
    Tunable(
        name="swiglu",
        summary="SwiGLU over interleaved gate and linear columns",
        axes=[Axis("rows", ranged=True, bucketed=True), Axis("width", ranged=True, multiple_of=2), DTYPE_AXIS],
        space=[
            {**_TILES, "STEPS": [1], "num_stages": [1]},
            {**_TILES, "STEPS": [2, 4], "num_stages": [1, 2, 3]},
        ],
        constraint=_constraint,
        default=_default,
        make_inputs=_make_inputs,
        launch=launch_swiglu,
        reference=swiglu_fp32,
        # The GPU's exponential and division are approximate, by a few units in fp32's last place.
        tolerance=lambda shape: Tolerance(atol=1e-6, rtol=ROUNDING[shape["dtype"]] + 4e-6),
        bytes=lambda shape: 1.5 * shape["rows"] * shape["width"] * DTYPES[shape["dtype"]].itemsize,
        flops=lambda shape: 4.5 * shape["rows"] * shape["width"],
        suites={
            "tiny": [{"rows": [4, 16], "width": [64], "dtype": ["float32"]}],
            "starter": _suite(5760, rows=(128, 1024, 8192)),
            "gpt-oss": _suite(5760),
            "qwen3-moe": _suite(1536, 3072),
            "deepseek-v3": _suite(4096),
            "mixtral": _suite(28672, 32768, rows=(2, 16, 128, 1024, 8192)),
        },
    )
)
