"""How soon a new process with an empty compile cache has launched ten tuned shapes of a matmul with 50 configs."""

from pathlib import Path
from typing import Any

from benchmarks.own_kernels.programs import Program

TOLERANCE = 1e-2


def measure(folder: Path) -> tuple[Any, list[str], list[str]]:
    program = Program("matmul_program", folder)
    # Else the first timed process alone would wait for the disk to deliver torch, Triton and the compilers.
    program.run("tiletune", "discarded")
    program.tune("tuning")
    # Before and after Triton's, as the host's speed drifts.
    before = program.start("tiletune, before", "tiletune", "before")
    program.start("triton.autotune", "triton", "theirs")
    after = program.start("tiletune, after", "tiletune", "after")

    for name, start in program.starts.items():
        if not all(error <= TOLERANCE for error in start["errors"]):
            program.faults.append(f"{name} is off torch's product by {start['errors']} of its largest value")
    for launch in (*before.get("launched", ()), *after.get("launched", ())):
        if not any(_is_winner(launch, result) for result in program.tuning["results"]):
            program.faults.append(f"tiletune launched {launch}, which is no winner")
    pairs = [("triton.autotune", "tiletune, before"), ("triton.autotune", "tiletune, after")]
    texts = [*program.describe_starts(pairs), *program.describe_tuning()]
    return {"starts": program.starts, "tuning": program.tuning}, texts, program.faults


def _is_winner(launch: dict[str, Any], result: dict[str, Any]) -> bool:
    return launch["shape"].items() <= result["shape"].items() and result["config"].items() <= launch["config"].items()
