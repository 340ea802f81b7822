"""Liger's DyT, whose partial sums are laid out by the config: none may be barred, and the results must be right."""

import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import table
from benchmarks.own_kernels.device import ON_GPU
from benchmarks.own_kernels.programs import Program

# Results are rounded to bf16.
TOLERANCE = 1e-2


def measure(folder: Path) -> tuple[Any, list[str], list[str]]:
    if not ON_GPU:
        sys.exit("Liger's DyT does not run in Triton's interpreter.")
    program = Program("dyt_program", folder)
    program.tune("cache")
    errors = program.run("tiletune", "cache")
    rows = [(width, name, f"{error:.1e}") for width, each in errors.items() for name, error in each.items()]
    program.faults += [
        f"the {name} differs at width {width}" for width, name, error in rows if not float(error) <= TOLERANCE
    ]
    program.faults += [f"{config} of {kernel} is barred" for _, kernel, config, _ in program.tuning["failed_trials"]]
    texts = [*program.describe_tuning(), table(("width", "result", "largest error / largest value"), rows)]
    return {"errors": errors, "tuning": program.tuning}, texts, program.faults
