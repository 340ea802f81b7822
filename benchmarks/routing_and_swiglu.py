"""Routing and SwiGLU beside `triton_kernels`, `torch.compile` and a copy: GPU time, host time and memory.

It launches what a fresh install is served, and first tunes the shapes for which that is not `exact`.
"""

import argparse
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.calls import Call, calls_for
from benchmarks.harness import host_microseconds, peak_bytes, report, shipped_or_tuned, side_by_side, table
from tiletune.client import Tolerance, explain
from tiletune.client.registry import find_kernel
from tiletune.core import grids
from tiletune.core.values import Config, Shape, describe
from tiletune.kernels.ceilings.kernel import launch_copy
from tiletune.kernels.ceilings.tuning import COPY
from tiletune.kernels.swiglu.launcher import launch_backward, launch_swiglu
from tiletune.kernels.swiglu.request import Request
from tiletune.tuner.checking.outputs import find_difference
from tiletune.tuner.checking.tensors import map_tensors

ROUTED = [
    {"experts": experts, "topk": k, "tokens": tokens, "dtype": "bfloat16"}
    for experts, k in ((128, 4), (256, 8))
    for tokens in (1, 16, 128, 1024, 8192, 65536)
]
ACTIVATED = [{"rows": rows, "width": 5760, "dtype": "bfloat16"} for rows in (4, 128, 1024, 8192, 65536)]
FP8 = [
    {"tracked": tracked, "rows": rows, "width": 5760, "dtype": "float8_e4m3fn"}
    for tracked in (False, True)
    for rows in (8192, 65536)
]
HALVES = [
    {"width": width, "rows": rows, "dtype": "bfloat16", "form": "silu"}
    for width, rows in ((1536, 128), (384, 65536), (1536, 65536), (28672, 8192))
]
PARTS = {"routing": ROUTED, "swiglu": ACTIVATED, "fp8": FP8, "silu": HALVES}
FEWEST_ROWS_FOR_COPY = 8192

Row = dict[str, Any]


def plain_swiglu(a: torch.Tensor, alpha: float, limit: float) -> torch.Tensor:
    gate, linear = a[..., 0::2].clamp(max=limit), a[..., 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (linear + 1)


def plain_silu(a: torch.Tensor, alpha: float, limit: None) -> torch.Tensor:
    gate, linear = a.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * linear


def copy_as_many_bytes(config: Config, a: torch.Tensor, *_: Any) -> torch.Tensor:
    """SwiGLU reads its input and writes half as much."""
    words = a.view(-1).view(torch.float32)
    return launch_copy(config, words[: len(words) * 3 // 4])


def yardsticks(shape: Shape) -> dict[str, Call]:
    found: dict[str, Call] = {}
    if shape["dtype"] == "bfloat16":
        torch.compiler.reset()
        compiled = torch.compile(plain_silu if shape["form"] == "silu" else plain_swiglu, fullgraph=True, dynamic=False)
        found["compiled"] = lambda a, alpha, limit, *_: compiled(a, alpha, limit)
    if shape["rows"] >= FEWEST_ROWS_FOR_COPY:
        found |= {f"copy {each}": functools.partial(copy_as_many_bytes, each) for each in grids.expand(COPY.space)}
    return found


def measure(kernel: str, axes: Shape) -> Row:
    tunable = find_kernel(kernel)
    shape = tunable.spec.shape(axes)
    torch.manual_seed(2024)
    inputs, served = tunable.make_inputs(shape, torch.device("cuda")), explain(kernel, **shape)
    ours, make_peer, reference = calls_for(kernel, shape, inputs)
    pair, expected = {"tuned": ours} | ({"peer": make_peer()} if make_peer else {}), reference(*inputs)
    if difference := find_difference(ours(*inputs), expected, tunable.tolerance(shape)):
        sys.exit(f"{kernel} {describe(axes)}: {difference}")
    # Only to show that the peer is given the same work, so the tolerance is loose.
    loose = Tolerance(1e-2, max(2e-2, tunable.tolerance(shape).rtol))
    peer_difference = find_difference(pair["peer"](*inputs), expected, loose) if make_peer else None
    del expected

    others = {"default": functools.partial(ours, config=tunable.default(shape))}
    others |= yardsticks(shape) if kernel == "swiglu" else {}
    times = side_by_side(pair | others, inputs, tunable.cache)
    rivals = {name: call for name, call in (pair | others).items() if not name.startswith("copy")}
    times["copy"] = min((time for name, time in times.items() if name.startswith("copy")), default=None)
    row = {"shape": shape, "config": served.answer.config, "source": served.source, "gpu_us": times}
    row["between_us"] = side_by_side(rivals, inputs, tunable.cache, between=True)
    row |= {"moved": tunable.bytes(shape), "peer_difference": peer_difference}
    if make_peer and shape["dtype"] == "bfloat16":
        row["held"] = {name: peak_bytes(call, inputs) for name, call in pair.items()}
        row["host_us"] = host_microseconds(pair, inputs)
        training = map_tensors(lambda tensor: tensor.detach().requires_grad_(), list(inputs))
        row["training_host_us"] = host_microseconds(pair, training)
    return row


def measure_backward(axes: Shape) -> tuple[object, ...]:
    """It reads the input and the result's gradient, and writes as much as the input."""
    tunable = find_kernel("swiglu")
    request = Request(*tunable.make_inputs(shape := tunable.spec.shape(axes), torch.device("cuda")))
    grad, moved = launch_swiglu(tunable.default(shape), request), 2.5 * request.a.nbytes
    words = torch.randn(int(moved) // 8, device="cuda")
    calls: dict[str, Call] = {"ours": lambda a, grad, _: launch_backward(request._replace(a=a), grad)}
    calls |= {str(each): lambda *given, each=each: launch_copy(each, given[2]) for each in grids.expand(COPY.space)}
    times = side_by_side(calls, [request.a, grad, words], tunable.cache)
    ours, copy = times.pop("ours"), min(times.values())
    rates = (f"{moved / time / 1e6:.2f}" for time in (ours, copy))
    return *(shape[axis] for axis in ("form", "dtype", "width", "rows")), *rates, f"{copy / ours:.0%}"


def gain(row: Row, over: str = "peer") -> float:
    return row["gpu_us"][over] / row["gpu_us"]["tuned"]


def speed_table(rows: list[Row], axes: list[str], rivals: list[str]) -> str:
    lines = [
        (
            *(row["shape"][axis] for axis in axes),
            *(f"{row['gpu_us'][name]:.2f}" for name in ("default", "tuned", *rivals)),
            *(f"{gain(row, name):.2f}x" for name in rivals),
        )
        for row in rows
    ]
    means = [f"{statistics.geometric_mean(gain(row, name) for row in rows):.2f}x" for name in rivals]
    last = ("geometric mean", *[""] * (len(axes) + 1 + len(rivals)), *means)
    return table((*axes, "default", "tuned", *rivals, *(f"over {name}" for name in rivals)), [*lines, last])


def bandwidth_table(rows: list[Row]) -> str:
    lines = [
        (
            *(row["shape"][axis] for axis in ("form", "dtype", "tracked", "width", "rows")),
            *(f"{row['moved'] / row['gpu_us'][name] / 1e6:.2f}" for name in ("tuned", "copy")),
            f"{gain(row, 'copy'):.0%}",
        )
        for row in rows
        if row["gpu_us"]["copy"]
    ]
    return table(("form", "dtype", "tracked", "width", "rows", "tuned TB/s", "copy TB/s", "share"), lines)


def cost_table(rows: list[Row], axes: list[str]) -> str:
    def beside(pair: dict[str, float]) -> str:
        return f"{pair['tuned']:,.0f} / {pair['peer']:,.0f} = {pair['tuned'] / pair['peer']:.2f}"

    lines = [
        (
            *(row["shape"][axis] for axis in axes),
            *(beside(row[cost]) for cost in ("host_us", "training_host_us", "held")),
        )
        for row in rows
    ]
    return table((*axes, "host µs, ours / peer", "with a gradient", "bytes"), lines)


def speed_tables(rows: list[Row], axes: list[str], rivals: list[str]) -> list[str]:
    between = [row | {"gpu_us": row["between_us"]} for row in rows]
    first, second = (speed_table(each, axes, rivals) for each in (rows, between))
    return ["Back to back:", first, "Between ordinary kernels:", second]


def tables(part: str, rows: list[Row]) -> list[str]:
    if part == "routing":
        axes = ["experts", "topk", "tokens"]
        return [*speed_tables(rows, axes, ["peer"]), cost_table(rows, axes)]
    if part == "swiglu":
        return [*speed_tables(rows, ["rows"], ["peer", "compiled"]), bandwidth_table(rows), cost_table(rows, ["rows"])]
    axes, rival = (["tracked", "rows"], "peer") if part == "fp8" else (["width", "rows"], "compiled")
    return [*speed_tables(rows, axes, [rival]), bandwidth_table(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", action="append", choices=PARTS, help="time only this part; may be repeated")
    arguments = parser.parse_args()
    kernels = {part: "routing" if part == "routing" else "swiglu" for part in arguments.only or PARTS}
    if kernels.keys() != {"silu"}:
        peers.make_importable()

    shapes: dict[str, list[Shape]] = {}
    for part, kernel in kernels.items():
        shapes.setdefault(kernel, []).extend(PARTS[part])
    with shipped_or_tuned(**shapes):
        measured = {part: [measure(kernel, axes) for axes in PARTS[part]] for part, kernel in kernels.items()}
    large = [axes for axes in shapes.get("swiglu", []) if axes["rows"] >= FEWEST_ROWS_FOR_COPY]
    backward = [measure_backward(axes) for axes in large if not axes.get("tracked")]

    report(
        arguments.output,
        "routing_and_swiglu",
        measured,
        *(text for part, rows in measured.items() for text in tables(part, rows)),
        table(("form", "dtype", "width", "rows", "backward TB/s", "copy TB/s", "share"), backward),
        *(
            f"For {describe(row['shape'])}, the peer's {row['peer_difference']}."
            for rows in measured.values()
            for row in rows
            if row["peer_difference"]
        ),
    )


if __name__ == "__main__":
    main()
