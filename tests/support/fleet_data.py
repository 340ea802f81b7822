"""A made-up fleet for the dashboard's tests, with figures that are easy to check. They are not measurements."""

import dataclasses

from tests.support.records import BUILD, DEFAULT, H100, H200, RUN, SPECS, problem, shape
from tiletune.core import ceilings
from tiletune.core.axes import Axis
from tiletune.core.devices import INTERPRETER, Device
from tiletune.core.jobs import JobRequest, Offer
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.misses import Miss
from tiletune.core.records import Build, Finals, Problem, Run, Status, Trial

NEWER = Build("3.9.0", "aaaa")
HOSTILE = """=<img src=x onerror="window.hacked=1"><b>{{7*7}}</b>'&amp;%{x}</script>/../?#"""
HOSTILE_SPEC = KernelSpec(
    HOSTILE, (Axis(HOSTILE, ranged=True), Axis(f"{HOSTILE}2", "text", choices=(HOSTILE, 1))), HOSTILE
)
HOSTILE_DEVICE = Device(HOSTILE, HOSTILE, 1, 1, 1)


def trial(config, time_us, work=(8e6, 1e6)):
    return Trial(config, Status.OK, (0.99 * time_us, time_us, 1.02 * time_us), "graph", "cold", *work, 1024)


def tune(store, tuned, config, time_us, default_us, run=RUN, **work):
    store.add_finals(tuned, run, Finals((trial(config, time_us, **work), trial(DEFAULT, default_us, **work)), DEFAULT))


def fill(store):
    """Problem 1 has a search, failures and two winners. Its speed-up is 4, and that of the newer build 2."""
    for device in (H200, H100, INTERPRETER):
        store.register(device, list(SPECS.values()))
    search = [
        trial({"BLOCK": block, "num_warps": warps}, 4.0 * block / warps) for block in (2, 4, 16) for warps in (1, 2)
    ]
    failures = [
        Trial({"BLOCK": 9}, Status.TOO_LARGE, reason="no room"),
        Trial({"BLOCK": 7}, Status.WRONG, reason="off"),
    ]
    store.add_trials(problem(), RUN, [*search, *failures])
    tune(store, problem(), {"BLOCK": 4, "num_warps": 2}, 8.0, 16.0)
    tune(store, problem(), {"BLOCK": 2, "num_warps": 2}, 4.0, 16.0)
    for rows, old_us, new_us in ((128, None, 8.0), (256, 10.0, 10.2), (512, 30.0, 20.0)):
        if old_us:
            tune(store, problem(rows=rows), {"BLOCK": 2}, old_us, 4 * old_us)
        tune(store, problem(rows=rows, build=NEWER), {"BLOCK": 2}, new_us, 2 * new_us)
    tune(store, problem(device=H100), {"BLOCK": 2}, 12.0, 24.0)
    tune(store, problem(device=INTERPRETER, rows=4), {"BLOCK": 2}, 1e4, 1e6)
    for size, time_us in ((2**27, 250.0), (2**10, 0.1)):
        yardstick = Problem(ceilings.COPY, {"size": size}, H200, BUILD)
        tune(store, yardstick, {"BLOCK": 2}, time_us, 2 * time_us, work=(1e9 if size > 2**20 else 1e6, 0))
    store.queue.report([Miss("swiglu", H200.name, shape(width=width), NEWER) for width in (2, 4, 4)])


def add_hostile(store):
    """Returns a failed job. Every name, value and reason holds markup."""
    run, build = Run(HOSTILE, HOSTILE, HOSTILE, HOSTILE, host=HOSTILE), Build(HOSTILE, HOSTILE)
    store.enrol(Offer(run, HOSTILE_DEVICE, [HOSTILE_SPEC], {HOSTILE: build}))
    shapes = [{HOSTILE: size, f"{HOSTILE}2": choice} for size, choice in ((1, HOSTILE), (2, HOSTILE), (2, 1))]
    for each in shapes:
        for source in ("older", HOSTILE):
            tuned = Problem(HOSTILE, each, HOSTILE_DEVICE, dataclasses.replace(build, source=source))
            tried = [trial({HOSTILE: value, "B": b}, 9.0) for value in (HOSTILE, 1, None) for b in (1, 2)]
            failure = Trial({HOSTILE: 2}, Status.CRASH, reason=HOSTILE)
            store.add_trials(tuned, run, [*tried, failure, dataclasses.replace(trial({}, 9.0), disturbed=HOSTILE)])
            tune(store, tuned, {HOSTILE: source}, 2.0 if source == "older" else 3.0, 6.0, run)
    job = store.queue.submit(JobRequest(HOSTILE, HOSTILE, shapes[:1]))
    store.finish(store.claim(run.id).token, HOSTILE)
    store.queue.report([Miss(HOSTILE, HOSTILE, shapes[0] | {HOSTILE: 99}, build)] * 9)
    return job
