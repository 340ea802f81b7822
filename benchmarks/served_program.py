"""A program that gets its configs from the service at TILETUNE_URL. It reads `tiletune tune --json` from a file."""

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.calls import calls_for, recorded_launches
from benchmarks.harness import side_by_side
from tiletune.client import Client, Tolerance
from tiletune.client.device import gpu_count
from tiletune.client.registry import find_kernel
from tiletune.tuner.checking.outputs import find_difference, poisoned_allocations


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(problem)


def use(tuned: dict[str, Any], client: Client, timed: bool) -> dict[str, Any]:
    tunable, shape = find_kernel(tuned["kernel"]), tuned["shape"]
    answer = client.best(tunable.name, **shape)
    require(answer.match == "exact" and answer.config == tuned["config"], f"{shape} was served {answer}")

    torch.manual_seed(2024)
    inputs = tunable.make_inputs(shape, torch.device("cuda" if gpu_count() else "cpu"))
    calls = calls_for(tunable.name, shape, inputs)
    expected = calls.reference(*inputs)
    with recorded_launches() as served, poisoned_allocations():
        result = calls.ours(*inputs)
    with recorded_launches() as explicit:
        calls.ours(*inputs, config=answer.config)
    require(served and served == explicit, f"{shape} launched {served}, not the served config")
    difference = find_difference(result, expected, tunable.tolerance(shape))
    require(difference is None, f"{shape}: {difference}")

    row = {"kernel": tunable.name, "shape": tunable.spec.brief(shape), "match": answer.match, "config": answer.config}
    if timed:
        contenders = {"default": functools.partial(calls.ours, config=tunable.default(shape)), "tuned": calls.ours}
        if calls.make_peer:
            contenders["peer"] = peer = calls.make_peer()
            # Only to show that the peer is given the same work, so the tolerance is loose.
            row["peer_difference"] = find_difference(peer(*inputs), expected, Tolerance(1e-2, 2e-2))
        row |= side_by_side(contenders, inputs, tunable.cache)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuned", type=Path)
    parser.add_argument("--time", action="store_true", help="also time the default, the served config and the peer")
    arguments = parser.parse_args()
    if arguments.time:
        peers.make_importable()
    client = Client()
    print(
        json.dumps([use(tuned, client, arguments.time) for tuned in json.loads(arguments.tuned.read_text())["results"]])
    )


if __name__ == "__main__":
    main()
