"""Whether each shipped winner of this GPU still beats its default when each runs without a pause."""

import argparse
import contextlib
import statistics
import sys
from pathlib import Path

from benchmarks.harness import report, table
from benchmarks.tuning.cases import Case
from benchmarks.tuning.retiming import Contest
from tiletune.client.device import probe
from tiletune.client.registry import load_kernels
from tiletune.compat.dry_runs import watch_launches
from tiletune.core import snapshots
from tiletune.core.finals import SMALLEST_GAIN
from tiletune.core.values import Config, describe
from tiletune.tuner.compile.pool import CompilePool
from tiletune.tuner.measure.turns import HEAVY_US
from tiletune.tuner.processes.fork_server import start_fork_server

SECONDS = 0.25
# A winner that is not clearly ahead is timed several times more, as a card's clock swings at its power limit.
CLEAR_LEAD, AGAIN = 0.98, 3

Pair = tuple[Case, dict[str, Config], bool]


def shipped_pairs() -> tuple[list[Pair], int]:
    """Each shape with its winner and default, and whether it is heavy; and how many winners are the default."""
    kernels, pairs, defaults = load_kernels(), [], 0
    for winner in snapshots.shipped().winners:
        problem, tunable = winner.problem, kernels[winner.problem.kernel]
        if problem.device.is_same_model(probe()):
            if winner.config == (default := tunable.default(shape := tunable.parse_shape(problem.shape))):
                defaults += 1
            else:
                configs = {"winner": winner.config, "default": default}
                pairs.append((Case(tunable.name, shape), configs, winner.time_us >= HEAVY_US))
    return pairs, defaults


def compile_in_parallel(pairs: list[Pair]) -> None:
    import torch

    kernels, compiles = load_kernels(), []
    with contextlib.closing(CompilePool([], 120)) as pool:
        for (kernel, shape), configs, _ in pairs:
            inputs = kernels[kernel].make_inputs(shape, torch.device("cuda"))
            with watch_launches(dry=True) as seen:
                for config in configs.values():
                    kernels[kernel].launch(config, *inputs)
            compiles += map(pool.submit, seen.requests)
        for each in compiles:
            each.result()


def retime(case: Case, configs: dict[str, Config], is_heavy: bool) -> dict[str, float]:
    import torch

    torch.cuda.empty_cache()
    contest = Contest(case, configs)
    if not is_heavy:
        return contest.in_turns()
    if (times := contest.one_by_one(SECONDS))["winner"] <= CLEAR_LEAD * times["default"]:
        return times
    again = [contest.one_by_one(SECONDS) for _ in range(AGAIN)]
    return {name: statistics.fmean(each[name] for each in again) for name in configs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    start_fork_server()
    pairs, defaults = shipped_pairs()
    if not pairs:
        sys.exit(f"No results are shipped for {probe().name}.")
    compile_in_parallel(pairs)
    times = {f"{pair[0].kernel} {describe(pair[0].axes)}": retime(*pair) for pair in pairs}
    ratios = {name: each["winner"] / each["default"] for name, each in times.items()}
    worst = sorted(ratios, key=ratios.__getitem__, reverse=True)
    slower = [name for name in worst if ratios[name] > 1 + SMALLEST_GAIN]
    rows = [
        (name, *(f"{time:.2f}" for time in times[name].values()), f"{ratios[name] - 1:+.1%}")
        for name in worst[: max(10, len(slower))]
    ]
    report(
        arguments.output,
        "under_load",
        times,
        f"{len(slower)} of {len(pairs)} winners are over {SMALLEST_GAIN:.0%} slower than their default, and "
        f"{sum(ratio > 1 for ratio in ratios.values())} are slower at all. Another {defaults} are the default.",
        table(("the closest shapes", "winner, µs", "default, µs", "winner against default"), rows),
    )
    sys.exit(bool(slower))


if __name__ == "__main__":
    main()
