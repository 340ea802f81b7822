"""Times the product and its peers side by side, and writes reports."""

import contextlib
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

ROUNDS = 21
SAMPLE_US, ALONE_US = 2000, 400_000
HOST_ROUNDS, HOST_CALLS, HOST_SECONDS = 15, 50, 0.6
TILETUNE = [sys.executable, "-P", "-m", "tiletune.cli"]


def side_by_side(
    contenders: Mapping[str, Callable[..., Any]], inputs: Sequence[Any], cache: str, between: bool = False
) -> dict[str, float]:
    """Median µs per call by graph replay. Contenders take turns, on the same copies of the inputs.

    With `between`, each call runs between two ordinary kernels, as in a model, and their time is taken off.
    """
    from tiletune.tuner.measure.timing import Timer

    timer = Timer(inputs, "graph", cache)
    for call in contenders.values():
        call(*inputs)
    quickest = min(timer.sample(timer.prepare(call, 4)) for call in contenders.values())
    prepare, launches = timer.prepare_between if between else timer.prepare, timer.launches_for(SAMPLE_US, quickest)
    bursts = [(name, prepare(call, launches)) for name, call in contenders.items()]
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(ROUNDS):
        first = turn % len(bursts)
        for name, batch in bursts[first:] + bursts[:first]:
            samples[name].append(timer.sample(batch))
    return {name: statistics.median(times) for name, times in samples.items()}


def one_by_one(contenders: Mapping[str, Callable[..., Any]], inputs: Sequence[Any], cache: str) -> dict[str, float]:
    """Mean µs per call over the second half of a run without a pause, in which each finds its own clock."""
    from tiletune.tuner.measure.timing import Timer

    timer, times = Timer(inputs, "graph", cache), {}
    for name, call in contenders.items():
        batch = timer.prepare(call, 4)
        replays = max(2, round(ALONE_US / (4 * timer.sample(batch))))
        times[name] = statistics.fmean(timer.samples(batch, replays)[replays // 2 :])
    return times


def host_microseconds(contenders: Mapping[str, Callable[..., Any]], inputs: Sequence[Any]) -> dict[str, float]:
    """Median time for an eager call to return. A round is too short to fill the GPU's queue, so no call waits."""
    import torch

    samples: dict[str, list[float]] = {name: [] for name in contenders}
    # Heavy kernels would keep the GPU busy for many seconds.
    end = time.monotonic() + HOST_SECONDS
    for _ in itertools.takewhile(lambda _: time.monotonic() < end, range(HOST_ROUNDS)):
        for name, call in contenders.items():
            call(*inputs)
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(HOST_CALLS):
                call(*inputs)
            samples[name].append((time.perf_counter() - started) * 1e6 / HOST_CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Callable[..., Any], inputs: Sequence[Any]) -> int:
    """The most GPU memory that one call holds, outputs and scratch, before the allocator rounds it up."""
    import torch

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call(*inputs)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def empty_state(folder: Path) -> dict[str, str]:
    """An environment with no database, no cached winners and no compiled kernels."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TILETUNE_")}
    return {
        **inherited,
        "TILETUNE_DB": str(folder / "tiletune.db"),
        "TILETUNE_CACHE": str(folder / "cache"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


@contextlib.contextmanager
def shipped_or_tuned(**shapes: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    """Serves what a fresh install is served, and first tunes each kernel's shapes for which that is not `exact`."""
    from tiletune.client import explain, refresh

    with tempfile.TemporaryDirectory() as folder:
        environment = empty_state(Path(folder))
        del environment["TRITON_CACHE_DIR"]
        environment |= {name: os.environ[name] for name in ["TRITON_CACHE_DIR"] if name in os.environ}
        os.environ.clear()
        os.environ.update(environment)
        for kernel, wanted in shapes.items():
            if missing := [axes for axes in wanted if explain(kernel, **axes).answer.match != "exact"]:
                (file := Path(folder) / "shapes.json").write_text(json.dumps(missing))
                subprocess.run([*TILETUNE, "tune", kernel, "--shapes", file], check=True, stdout=sys.stderr)
        refresh()
        yield


def run_json(command: Sequence[str], environment: Mapping[str, str], timeout: float = 540) -> tuple[Any, float]:
    """The JSON on the last line that a process prints, and the process's wall time."""
    started = time.monotonic()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=timeout)
    return json.loads(done.stdout.splitlines()[-1]), time.monotonic() - started


def report(output: Path, name: str, data: Any, *parts: str) -> None:
    """Writes NAME.json and NAME.md, and prints the latter under the card and versions."""
    import torch
    import triton

    cores = len(os.sched_getaffinity(0))
    machine = f"{torch.cuda.get_device_name()}, {cores} cores, torch {torch.__version__}, Triton {triton.__version__}"
    write_report(output, name, machine, data, *parts)


def write_report(output: Path, name: str, machine: str, data: Any, *parts: str) -> None:
    text = "\n\n".join([machine, *parts]) + "\n"
    output.mkdir(parents=True, exist_ok=True)
    (output / f"{name}.json").write_text(json.dumps({"machine": machine, "data": data}, indent=1))
    (output / f"{name}.md").write_text(text)
    print(text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
