"""Block-sparse matmul beside Triton 2's op, torch's BSR product and dense cuBLAS, on every shape of its suites.

It launches what a fresh install is served, and first tunes the shapes for which that is not `exact`.
"""

import argparse
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch.sparse._triton_ops import bsr_dense_mm

from benchmarks import peers
from benchmarks.calls import Call, calls_for
from benchmarks.harness import host_microseconds, peak_bytes, report, shipped_or_tuned, side_by_side, table
from tiletune.client import Tolerance, explain
from tiletune.core.values import Shape, describe
from tiletune.kernels.blocksparse import to_bsr, to_dense
from tiletune.kernels.blocksparse.plan import Plan
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE
from tiletune.tuner.checking.outputs import find_difference
from tiletune.tuner.shapes import suite_shapes

SUITES = ("pruned", "patterns", "attention")
# Only to show that a peer is given the same work.
LOOSE = Tolerance(5e-2, 5e-2)

Row = dict[str, Any]


def dense_product(plan: Plan, a: torch.Tensor, b: torch.Tensor) -> Call:
    """The sparse operand's dense copy is made once, and not timed."""
    filled = None if plan.mode == "sdd" else to_dense(a if plan.mode == "dsd" else b, plan.layout)

    def multiply(_plan: Plan, a: torch.Tensor, b: torch.Tensor, _tf32: bool) -> torch.Tensor:
        a, b = filled if plan.mode == "dsd" else a, filled if plan.mode == "dds" else b
        left, right = a.mT if plan.trans_a else a, b.mT if plan.trans_b else b
        return right.mT @ left.mT if plan.trans_c else left @ right

    return multiply


def bsr_products(plan: Plan, a: torch.Tensor) -> dict[str, Call]:
    """torch has two kernels. The faster one counts."""
    first = to_bsr(a, plan.layout)
    indices, size = (first.crow_indices()[0, 0], first.col_indices()[0, 0]), first.shape[2:]

    def through(product: Call) -> Call:
        return lambda _plan, a, b, _tf32: product(
            torch.sparse_bsr_tensor(*indices, a[0], size, check_invariants=False), b[0, 0]
        )[None, None]

    return {"bsr mm": through(torch.mm), "bsr_dense_mm": through(bsr_dense_mm)}


def is_plain(shape: Shape) -> bool:
    return shape["batch"] == 1 and not any(shape[name] for name in ("trans_a", "trans_b", "trans_c"))


def measure(shape: Shape) -> Row:
    torch.manual_seed(2024)
    inputs, served = BLOCKSPARSE.make_inputs(shape, torch.device("cuda")), explain("blocksparse", **shape)
    plan, a, b, _ = inputs
    ours, make_peer, reference = calls_for("blocksparse", shape, inputs)
    pair, expected = {"tuned": ours, "old": make_peer()}, reference(*inputs)
    sparse = pair | (bsr_products(plan, a) if plan.mode == "dsd" and is_plain(shape) else {})
    if difference := find_difference(ours(*inputs), expected, BLOCKSPARSE.tolerance(shape)):
        sys.exit(f"{describe(shape)}: {difference}")
    wrong = [name for name, call in sparse.items() if find_difference(call(*inputs), expected, LOOSE)]
    del expected

    others = {"default": functools.partial(ours, config=BLOCKSPARSE.default(shape)), "dense": dense_product(plan, a, b)}
    times = side_by_side(sparse | others, inputs, BLOCKSPARSE.cache)
    times["bsr"] = min((time for name, time in times.items() if name.startswith("bsr")), default=None)
    print(describe(shape), times, file=sys.stderr)
    row = {"shape": shape, "config": served.answer.config, "source": served.source, "gpu_us": times, "wrong": wrong}
    scratch = peak_bytes(ours, inputs) - ours(*inputs).nbytes
    return row | {"host_us": host_microseconds(pair, inputs), "scratch": scratch, "tables": plan.tables.nbytes}


def gain(row: Row, over: str) -> float:
    return row["gpu_us"][over] / row["gpu_us"]["tuned"]


def speed_table(rows: list[Row]) -> str:
    def line(row: Row) -> list[object]:
        shape, times = row["shape"], row["gpu_us"]
        transposes = "".join(name for name in "abc" if shape[f"trans_{name}"])
        sizes = " x ".join(str(shape[axis]) for axis in ("batch", "m", "n", "k"))
        return [
            *(shape["mode"], transposes, shape["pattern"], sizes, shape["block"], f"{shape['density']:.0%}"),
            *(f"{times[name]:.1f}" if times[name] else "" for name in ("default", "tuned", "old", "bsr", "dense")),
            f"{gain(row, 'old'):.2f}x",
            f"{shape['density'] * gain(row, 'dense'):.0%}",
        ]

    axes = "mode", "transposed", "pattern", "batch x m x n x k", "block", "density"
    return table((*axes, "default", "tuned", "old", "BSR", "dense", "over old", "dense rate"), [*map(line, rows)])


def summary(cells: list[Row], rows: list[Row]) -> str:
    lines = []
    for peer in ("old", "bsr"):
        gains = [gain(row, peer) for row in cells if row["gpu_us"][peer]]
        lines.append(
            f"{len(gains)} cells over {peer}: {statistics.geometric_mean(gains):.2f}x, at least {min(gains):.2f}x."
        )
    host = {name: statistics.median(row["host_us"][name] for row in rows) for name in ("tuned", "old")}
    lines.append(f"Median host time: {host['tuned']:.0f} µs, against the old op's {host['old']:.0f} µs.")
    lines.append(
        f"Most bytes: {', '.join(f'{max(row[part] for row in rows):,} of {part}' for part in ('scratch', 'tables'))}."
    )
    lines += [f"For {describe(row['shape'])}, {name} is wrong." for row in rows for name in row["wrong"]]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    peers.make_importable()
    shapes = [shape for suite in SUITES for shape in suite_shapes(BLOCKSPARSE, suite)]

    with shipped_or_tuned(blocksparse=shapes):
        rows = [measure(shape) for shape in shapes]

    cells = [row for row in rows if is_plain(row["shape"]) and row["shape"]["pattern"] == "random"]
    others = [row for row in rows if row not in cells]
    report(output, "blocksparse", rows, speed_table(cells), speed_table(others), summary(cells, rows))


if __name__ == "__main__":
    main()
