"""Attention's tuning declaration."""

import functools
from typing import Any

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core.grids import Grid
from tiletune.core.sizes import ceil_div
from tiletune.core.spaces import fitted
from tiletune.core.spaces.attention import SPACE
from tiletune.core.spaces.shapes import check_attention
from tiletune.core.values import Shape
from tiletune.kernels.attention.launcher import launch_attention
from tiletune.kernels.attention.reference import attention_fp32
from tiletune.kernels.attention.request import BLOCKS, HEAD_SIZES, Request
from tiletune.kernels.shared.arguments import DTYPES, ROUNDING

# Only the device knows a call's real lengths and layout, so tuning assumes these.
_SHORTEST, _DENSITY = 1 / 8, 0.25
# Scores this spread out give a few keys most of the weight, so that one lost tile shows in a long sequence.
_SCORE_DEVIATION = 2


def _share_range(shape: Shape) -> tuple[float, float]:
    """Lengths lie evenly between these multiples of `seqlen`."""
    return {"equal": (1, 1), "padded": (_SHORTEST, 1), "packed": (_SHORTEST, 2 - _SHORTEST)}[shape["lengths"]]


def _make_inputs(shape: Shape, device: torch.device) -> tuple[Request]:
    batch, seqlen, heads, depth, block = (shape[name] for name in ("batch", "seqlen", "heads", "headdim", "block"))
    shortest, longest = _share_range(shape)
    shares = shortest + (longest - shortest) * (torch.randperm(batch, device="cpu").double() + 0.5) / batch
    cu_seqlens = seqused = layout = None
    rows, most = [batch, seqlen], seqlen
    if shape["lengths"] == "packed":
        bounds = torch.nn.functional.pad(shares.cumsum(0) * seqlen, (1, 0)).round()
        cu_seqlens, rows, most = bounds.int().to(device), [batch * seqlen], int(bounds.diff().max())
    elif shape["lengths"] == "padded":
        seqused = (shares * seqlen).ceil().int().to(device)
    if block:
        side = ceil_div(most, block)
        layout = (torch.rand(heads, side, side, device=device) < _DENSITY) | torch.eye(side, device=device).bool()
    q, k, v = (
        torch.randn(*rows, count, depth, dtype=DTYPES[shape["dtype"]], device=device)
        for count in (heads, heads // shape["group"], heads // shape["group"])
    )
    return (Request(q.mul_(_SCORE_DEVIATION), k, v, shape["causal"], depth**-0.5, cu_seqlens, seqused, layout, block),)


def _flops(shape: Shape) -> float:
    shortest, longest = _share_range(shape)
    mean_square = ((shortest + longest) / 2) ** 2 + (longest - shortest) ** 2 / 12 * (1 - shape["batch"] ** -2)
    pairs = shape["batch"] * mean_square * shape["seqlen"] ** 2 * (0.5 if shape["causal"] else 1)
    return float(4 * pairs * (_DENSITY if shape["block"] else 1) * shape["heads"] * shape["headdim"])


def _bytes(shape: Shape) -> float:
    read = sum(_share_range(shape)) / 2 * (1 + 2 / shape["group"])
    return float(2 * shape["batch"] * shape["seqlen"] * shape["heads"] * shape["headdim"] * (read + 1))


def _shapes(batch: int, seqlen: int, **others: Any) -> Grid:
    usual: Grid = {"heads": [16], "headdim": [128], "causal": [True], "dtype": ["bfloat16"]}
    return {"batch": [batch], "seqlen": [seqlen], **usual, **others}


ATTENTION = register(
    Tunable(
        name="attention",
        summary="Forward self-attention with causal masks, grouped heads, variable lengths and block layouts",
        axes=[
            Axis("batch", ranged=True, bucketed=True),
            Axis("heads", ranged=True),
            Axis("seqlen", ranged=True, bucketed=True),
            Axis("headdim", choices=HEAD_SIZES),
            Axis("causal", "bool"),
            Axis("dtype", "dtype", choices=("float16", "bfloat16")),
            Axis("group", ranged=True, default=1),
            Axis("lengths", "text", choices=("equal", "padded", "packed"), default="equal"),
            Axis("block", choices=(0, *BLOCKS), default=0),
        ],
        check_shape=check_attention,
        interchangeable_dtypes=[("float16", "bfloat16")],
        space=SPACE.grids,
        constraint=SPACE.constraint,
        default=SPACE.default,
        baseline=functools.partial(fitted.baseline, "attention"),
        make_inputs=_make_inputs,
        launch=launch_attention,
        reference=attention_fp32,
        # The weights are rounded to the inputs' dtype, and the values are about 1.
        tolerance=lambda shape: Tolerance(ROUNDING[shape["dtype"]], ROUNDING[shape["dtype"]]),
        bytes=_bytes,
        flops=_flops,
        suites={
            "tiny": [_shapes(1, 32, heads=[1], headdim=[64], dtype=["float16"])],
            "starter": [_shapes(4, 4096)],
            "long": [
                _shapes(16384 // seqlen, seqlen, **others)
                for seqlen in (4096, 16384)
                for others in (
                    {},
                    {"heads": [32], "headdim": [64]},
                    {"heads": [32], "group": [4]},
                    {"causal": [False, True], "block": [128]},
                )
            ],
            "unmasked": [
                _shapes(4, 4096, causal=[False]),
                _shapes(4, 4096, causal=[False], heads=[32], headdim=[64]),
                _shapes(1, 16384, causal=[False]),
            ],
            # For the fitted defaults.
            "varied": [
                *(
                    _shapes(batch, seqlen, headdim=[64, 128], causal=[causal])
                    for batch, seqlen, causal in [(1, 512, True), (1, 1024, False), (1, 2048, True), (16, 1024, True)]
                ),
                _shapes(32, 512, headdim=[64, 128], causal=[False]),
                _shapes(64, 256, headdim=[64, 128]),
                _shapes(16, 512, headdim=[64], causal=[False, True], lengths=["packed"]),
                _shapes(2, 4096, headdim=[64], block=[64]),
            ],
            "ragged": [_shapes(4, 2048, lengths=["packed", "padded"]), _shapes(32, 1024, lengths=["packed"])],
            "short": [
                _shapes(8192, 34, heads=[8], lengths=["packed"]),
                _shapes(8192, 64, heads=[8], lengths=["equal", "padded"]),
            ],
        },
    )
)
