"""Liger's fused MoE as it comes, and with `install` and `tune --run`: results, steady time and start-up."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import table
from benchmarks.own_kernels.programs import Program

# Atomics sum the gradient of the routing weights in bf16, which alone can differ by 1e-2.
TOLERANCE = 3e-2
SAVES_CHOICES = {"TRITON_CACHE_AUTOTUNING": "1"}
OURS_EMPTY, OURS_WARM = "tiletune, empty compile cache", "tiletune, warm compile cache"
THEIRS_EMPTY, THEIRS_WARM = "triton.autotune, empty compile cache", "triton.autotune, warm compile cache"
THEIRS_SAVED = "triton.autotune, warm, with TRITON_CACHE_AUTOTUNING=1"


def measure(folder: Path) -> tuple[Any, list[str], list[str]]:
    program, compared, texts = Program("moe_program", folder), None, []
    # Else the first timed process alone would wait for the disk to deliver torch, Triton and the compilers.
    program.run("tiletune", "discarded")
    program.tune("warm")  # It compiles every config, so Triton's warm start need not wait for its cold one.
    program.start(OURS_EMPTY, "tiletune", "ours")
    program.start(OURS_WARM, "tiletune", "warm")
    program.start(THEIRS_WARM, "triton", "warm", SAVES_CHOICES)
    program.start(THEIRS_SAVED, "triton", "warm", SAVES_CHOICES)
    try:
        compared = program.run("both", "warm", SAVES_CHOICES)
    except subprocess.SubprocessError as error:
        program.faults.append(f"the comparison did not finish: {error}")
    else:
        print(*(texts := _describe(compared)), sep="\n\n", file=sys.stderr)
        errors = compared["errors"]["tiletune"]
        program.faults += [f"the {name} differs" for name, error in errors.items() if not error <= TOLERANCE]
    # Last, as it is by far the longest, and may run out of time.
    program.start(THEIRS_EMPTY, "triton", "theirs")

    pairs = [(THEIRS_EMPTY, OURS_EMPTY), (THEIRS_WARM, OURS_WARM), (THEIRS_SAVED, OURS_WARM)]
    texts += [*program.describe_starts(pairs), *program.describe_tuning()]
    return {"compared": compared, "starts": program.starts, "tuning": program.tuning}, texts, program.faults


def _describe(compared: dict[str, Any]) -> list[str]:
    times = [(name, *(f"{t[c]:.3f}" for c in ("triton", "tiletune", "ratio"))) for name, t in compared["times"].items()]
    ours, theirs = compared["errors"]["tiletune"], compared["errors"]["triton"]
    return [
        f"{compared['size']}.",
        table(("steady state", "triton.autotune, ms", "tiletune, ms", "ours / Triton's"), times),
        f"The largest difference from Triton's result, as a share of its largest value. The tolerance is {TOLERANCE}.",
        table(("result", "tiletune", "Triton again"), [(n, f"{ours[n]:.1e}", f"{theirs[n]:.1e}") for n in ours]),
    ]
