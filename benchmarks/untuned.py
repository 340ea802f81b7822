"""What a fresh install is served for shapes that are in no suite, beside their own winners and Triton 2's op."""

import argparse
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.calls import calls_for
from benchmarks.harness import report, shipped_or_tuned, side_by_side, table
from tiletune.client import explain
from tiletune.client.registry import find_kernel
from tiletune.core.lookup.index import Answer
from tiletune.core.values import Shape, describe
from tiletune.tuner.checking.outputs import find_difference

Row = dict[str, Any]


def product(mode: str, block: int, m: int, n: int, k: int, density: float, **others: Any) -> Shape:
    return {"mode": mode, "block": block, "m": m, "n": n, "k": k, "density": density, **others}


def sequences(batch: int, seqlen: int, heads: int, headdim: int, causal: bool, **others: Any) -> Shape:
    return {"batch": batch, "seqlen": seqlen, "heads": heads, "headdim": headdim, "causal": causal, **others}


def in_both_dtypes(*shapes: Shape) -> list[Shape]:
    return [{"dtype": ("bfloat16", "float16")[number % 2], **shape} for number, shape in enumerate(shapes)]


SHAPES = {
    "blocksparse": in_both_dtypes(
        *(product(mode, 64, 4096, 4096, 4096, 0.25, dtype="float16") for mode in ("sdd", "dsd", "dds")),
        *(product(mode, 32, 512, 512, 8192, 0.25, dtype="bfloat16") for mode in ("sdd", "dsd", "dds")),
        product("dsd", 16, 3072, 1536, 768, 0.3),
        product("dds", 16, 2560, 5120, 5120, 0.2, trans_b=True),
        product("sdd", 16, 1536, 1536, 3072, 0.15, trans_a=True),
        product("dsd", 32, 6144, 3072, 6144, 0.4, trans_a=True),
        product("dds", 64, 384, 14336, 4096, 0.5),
        product("sdd", 64, 3072, 3072, 64, 0.2, trans_b=True, batch=12),
        product("dsd", 128, 11008, 1280, 4096, 0.125),
        product("sdd", 128, 5120, 2560, 1536, 0.35),
        product("dds", 32, 48, 11008, 4096, 0.3, trans_b=True),
        product("dsd", 64, 1536, 80, 1536, 0.2, batch=24),
        product("sdd", 32, 3584, 768, 6000, 0.4, trans_a=True, trans_c=True),
        product("dsd", 32, 4608, 1200, 9216, 0.08),
        product("sdd", 64, 4608, 2304, 320, 0.2, trans_b=True),
        product("dds", 128, 1792, 2304, 9216, 0.45, trans_b=True),
        product("dsd", 16, 4608, 320, 2816, 0.08, trans_b=True),
        product("sdd", 32, 5632, 3584, 3328, 0.2),
        product("dds", 64, 320, 2816, 7168, 0.45, trans_b=True),
        product("dsd", 128, 2304, 96, 1792, 0.2),
    ),
    "attention": in_both_dtypes(
        sequences(3, 3000, 24, 128, True, group=3),
        sequences(6, 1500, 20, 64, False),
        sequences(1, 6000, 12, 128, False),
        sequences(48, 384, 12, 64, True),
        sequences(1, 700, 28, 128, True, group=7),
        sequences(12, 1200, 12, 128, True, lengths="packed"),
    ),
    "swiglu": in_both_dtypes(
        {"rows": 48, "width": 22016, "form": "silu"},
        {"rows": 3000, "width": 2816, "form": "silu"},
        {"rows": 500, "width": 1440},
    ),
    "routing": in_both_dtypes(
        {"tokens": 48, "experts": 60, "topk": 4},
        {"tokens": 3000, "experts": 160, "topk": 6},
        {"tokens": 20000, "experts": 16, "topk": 2},
    ),
    "moe": in_both_dtypes(
        {"tokens": 24, "hidden": 2048, "width": 1024, "experts": 64, "topk": 8},
        {"tokens": 700, "hidden": 2048, "width": 1408, "experts": 60, "topk": 4},
        {"tokens": 3000, "hidden": 4096, "width": 1408, "experts": 128, "topk": 8},
    ),
}


def measure(kernel: str, axes: Shape, served: Answer) -> Row:
    tunable = find_kernel(kernel)
    torch.manual_seed(2024)
    inputs = tunable.make_inputs(shape := tunable.spec.shape(axes), torch.device("cuda"))
    configs = {"served": served.config, "tuned": explain(kernel, **shape).answer.config}
    calls = {name: functools.partial(tunable.launch, config) for name, config in configs.items()}
    if difference := find_difference(calls["served"](*inputs), tunable.reference(*inputs), tunable.tolerance(shape)):
        sys.exit(f"{kernel} {describe(axes)}: {difference}")
    peer = {"old": calls_for(kernel, shape, inputs).make_peer()} if kernel == "blocksparse" else {}
    times = side_by_side(calls | peer, inputs, tunable.cache, between=True)
    print(kernel, describe(axes), times, file=sys.stderr)
    return {"axes": axes, "match": "fitted" if served.fitted else served.match, "configs": configs, "us": times}


def ratios(rows: list[Row], one: str, other: str) -> list[float]:
    return [row["us"][one] / row["us"][other] for row in rows]


def tables(kernel: str, rows: list[Row]) -> list[str]:
    lines = [(describe(row["axes"]), row["match"], *(f"{time:.1f}" for time in row["us"].values())) for row in rows]
    # A winner that does badly on this layout must not flatter the served configs.
    losses = [max(ratio, 1) for ratio in ratios(rows, "served", "tuned")]
    summary = f"Served over tuned: {statistics.geometric_mean(losses):.2f}, at worst {max(losses):.2f}."
    if kernel == "blocksparse":
        gains = ratios(rows, "old", "served")
        summary += f" Over the old op: {statistics.geometric_mean(gains):.2f}x, at least {min(gains):.2f}x."
    return [table((kernel, "match", *rows[0]["us"]), lines), summary]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    peers.make_importable()
    with shipped_or_tuned():
        served = {kernel: [explain(kernel, **axes).answer for axes in shapes] for kernel, shapes in SHAPES.items()}
    if any(answer.match == "exact" for answers in served.values() for answer in answers):
        sys.exit("One of the shapes has a shipped winner.")
    with shipped_or_tuned(**SHAPES):
        rows = {
            kernel: [measure(kernel, *pair) for pair in zip(shapes, served[kernel], strict=True)]
            for kernel, shapes in SHAPES.items()
        }
    report(output, "untuned", rows, *(text for each in rows.items() for text in tables(*each)))


if __name__ == "__main__":
    main()
