"""The host time that a hit adds to a real launch."""

import math
import os
import random
import statistics
import timeit
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import empty_state, table
from benchmarks.own_kernels import kernels
from benchmarks.own_kernels.device import DEVICE, DTYPE, ON_GPU, synchronize
from benchmarks.own_kernels.hits import launch_timers

# Short rounds, so that the host's speed hardly drifts within one, and the GPU's queue never fills.
ROUNDS, CALLS = (1001, 50) if ON_GPU else (11, 1)
SIDE = 64
CONTROL = "bare again"


def measure(folder: Path) -> tuple[Any, list[str], list[str]]:
    environment = empty_state(folder)
    os.environ.clear()
    os.environ.update(environment)
    a, b, c = (torch.randn(SIDE, SIDE, dtype=DTYPE, device=DEVICE) for _ in range(3))
    product = (a, b, c, SIDE, SIDE, SIDE, *a.stride(), *b.stride(), *c.stride())
    # Small tiles, so that the GPU keeps up with the host.
    small = [each for each in kernels.MATMUL_CONFIGS if each.kwargs["BLOCK_M"] * each.kwargs["BLOCK_N"] <= SIDE**2]
    addition = (kernels.ADD_CONFIGS, ["n"], kernels.add_grid, (a, b, c, a.numel()))
    cases = {
        "add, 4 arguments": (kernels.add, *addition),
        "add, with a heuristic": (kernels.add_with_heuristic, *addition),
        "matmul, 12 arguments": (kernels.matmul, small, ["M", "N", "K"], kernels.matmul_grid, product),
    }
    data, rows = {}, []
    for name, case in cases.items():
        timers = launch_timers(*case)
        data[name] = samples = take_turns(timers | {CONTROL: timers["bare"]})
        added = [added_to(samples["bare"], samples[way]) for way in ("triton.autotune", "autotune", CONTROL)]
        cells = [f"{middle:.2f} ({low:.2f} to {high:.2f})" for low, middle, high in added]
        rows.append((name, f"{statistics.median(samples['bare']):.2f}", *cells, f"{added[1][1] / added[0][1]:.2f}"))
    header = ("kernel", "bare, µs", "triton.autotune adds", "autotune adds", f"{CONTROL} adds", "ours / Triton's")
    method = f"Medians of the differences within {ROUNDS} rounds of {CALLS} calls, with 95% intervals."
    return data, [table(header, rows), method], []


def take_turns(timers: Mapping[str, timeit.Timer]) -> dict[str, list[float]]:
    """µs per call in each round. Each round has its own order."""
    chance, samples = random.Random(0), {name: list[float]() for name in timers}
    for _ in range(ROUNDS):
        for name in chance.sample(list(timers), len(timers)):
            synchronize()
            timers[name].timeit(1)  # The first launch after a wait is slower.
            samples[name].append(timers[name].timeit(CALLS) * 1e6 / CALLS)
    return samples


def added_to(bare: list[float], wrapped: list[float]) -> tuple[float, float, float]:
    """The median of the paired differences, between the ends of its 95% interval by the sign test."""
    differences = sorted(time - base for base, time in zip(bare, wrapped, strict=True))
    middle, reach = len(differences) // 2, math.ceil(0.98 * math.sqrt(len(differences)))
    return differences[middle - reach], differences[middle], differences[middle + reach]
