"""How long tuning takes beside `triton.autotune` and Helion, and how good and how repeatable its winners are."""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import TILETUNE, empty_state, report, run_json, side_by_side, table
from tiletune.client.registry import find_kernel
from tiletune.core.jobs import JobRequest, JobState
from tiletune.core.tasks import SearchOptions, TaskFailure
from tiletune.core.values import Config, Shape, describe
from tiletune.store import Store
from tiletune.tuner.compile.pool import CompilePool
from tiletune.tuner.processes.fork_server import start_fork_server
from tiletune.tuner.shapes import task_for
from tiletune.tuner.tuner import Tuner

SDD = {"mode": "sdd", "block": 64, "m": 4096, "n": 4096, "k": 4096, "density": 0.25, "dtype": "bfloat16"}
TUNE_SDD = [*TILETUNE, "tune", "blocksparse", *describe(SDD).split(), "--strategy", "exhaustive", "--json"]
LATER_SHAPES = [{"density": 0.1}, {"density": 0.5}, {"m": 2048, "n": 2048}, {"k": 1024}]
REPEATED = [
    ("swiglu", {"rows": 128, "width": 5760, "dtype": "bfloat16"}),
    ("blocksparse", {**SDD, "mode": "dsd", "block": 128, "density": 0.5}),
]
REPEATS = 5
JOB_SECONDS = 120
PEER_SECONDS = 250


def tune_with(tuner: str, environment: dict[str, str]) -> dict[str, Any]:
    if tuner != "tiletune":
        found, seconds = run_json(
            [sys.executable, "-m", "benchmarks.peer_tuners", tuner, json.dumps(SDD)], environment, PEER_SECONDS
        )
        return {**found, "seconds": seconds}
    found, seconds = run_json(TUNE_SDD, environment)
    (result,) = found["results"]
    return {"config": result["config"], "tried": sum(result["trials"].values()), "seconds": seconds}


def later_shapes(environment: dict[str, str]) -> list[float]:
    """Seconds from submitting each job to its end. The first job also pays for starting the worker's processes."""
    queue, seconds = Store(environment["TILETUNE_DB"]).queue, []
    with subprocess.Popen([*TILETUNE, "worker", "--json"], env=environment, stdout=subprocess.PIPE) as worker:
        try:
            device = json.loads(worker.stdout.readline())["devices"][0]
            for change in LATER_SHAPES:
                started, job = time.monotonic(), queue.submit(JobRequest("blocksparse", device, [SDD | change]))
                while (job := queue.job(job.id)).state is not JobState.DONE:
                    if job.state is JobState.FAILED or time.monotonic() > started + JOB_SECONDS:
                        sys.exit(f"job {job.id} is {job.state}: {job.error}")
                    time.sleep(0.02)
                seconds.append(time.monotonic() - started)
        finally:
            worker.terminate()
    return seconds


def independent_winners(kernel: str, axes: Shape, folder: Path, pool: CompilePool) -> dict[str, Config]:
    """Each tuning has its own database, seed and measuring process. They share only compiled binaries."""
    tunable, winners = find_kernel(kernel), {}
    for seed in range(REPEATS):
        with contextlib.closing(Tuner(Store(str(folder / f"{kernel}{seed}.db")), pool, [], 0, 120)) as tuner:
            (result,) = tuner.run([task_for(tunable, tunable.spec.shape(axes), SearchOptions(seed=seed))])
        if isinstance(result, TaskFailure):
            raise result.error
        winners[f"seed {seed}"] = result.winner.config
    return winners


def retime(kernel: str, axes: Shape, configs: dict[str, Config]) -> dict[str, float]:
    import torch

    tunable = find_kernel(kernel)
    torch.manual_seed(0)
    inputs = tunable.make_inputs(tunable.spec.shape(axes), torch.device("cuda"))
    contenders = {name: functools.partial(tunable.launch, config) for name, config in configs.items()}
    return side_by_side(contenders, inputs, tunable.cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--peers", nargs="*", choices=["triton", "helion"], default=["triton", "helion"])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, tunings, failures = Path(name), {}, []
        # Else the first tuner alone would wait for the disk to deliver torch, Triton and the compilers.
        run_json([*TUNE_SDD, "--budget", "1"], empty_state(folder / "discarded"))
        for tuner in ["tiletune", *arguments.peers]:
            try:
                tunings[tuner] = tune_with(tuner, empty_state(folder / tuner))
            except subprocess.SubprocessError as error:
                failures.append(f"{tuner} did not finish: {error}")
            print(tuner, tunings.get(tuner) or failures[-1], file=sys.stderr)
        later = {
            "after the exhaustive run": later_shapes(empty_state(folder / "tiletune")),
            "from empty caches": later_shapes(empty_state(folder / "worker")),
        }
        print(later, file=sys.stderr)

        os.environ.update(empty_state(folder / "tiletune"))
        start_fork_server()
        with contextlib.closing(CompilePool([], 120)) as pool:
            winners = [independent_winners(kernel, axes, folder, pool) for kernel, axes in REPEATED]
        # This process opens the GPU only now, so that no tuner saw a shared card.
        times = retime("blocksparse", SDD, {tuner: found["config"] for tuner, found in tunings.items()})
        repeats = [retime(*case, configs) for case, configs in zip(REPEATED, winners, strict=True)]

    ours = tunings["tiletune"]["seconds"]
    speed = [
        (tuner, found["tried"], f"{found['seconds']:.1f}", f"{found['seconds'] / ours:.1f}x", f"{times[tuner]:.2f}")
        for tuner, found in tunings.items()
    ]
    spreads = [
        (f"{kernel} {describe(axes)}", ", ".join(f"{t:.2f}" for t in each), f"{max(each) / min(each) - 1:.1%}")
        for (kernel, axes), each in zip(REPEATED, (list(found.values()) for found in repeats), strict=True)
    ]
    report(
        arguments.output,
        "tuning_speed",
        {"tunings": tunings, "times": times, "later": later, "winners": winners, "repeats": repeats},
        table(("tuner", "configs", "seconds", "against ours", "winner µs"), speed),
        table(
            ("seconds per job", *map(describe, LATER_SHAPES)), [(k, *(f"{s:.1f}" for s in v)) for k, v in later.items()]
        ),
        table(("shape", "five winners, µs", "spread"), spreads),
        *failures,
    )


if __name__ == "__main__":
    main()
