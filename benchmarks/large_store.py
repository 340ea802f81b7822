"""Fills a database for load tests. Its devices and timings are made up, and serve only to take up room."""

import dataclasses
import itertools
import random
from collections.abc import Iterator

from sqlalchemy import func, insert, select

from tiletune.core import grids, snapshots, spaces
from tiletune.core.devices import Device
from tiletune.core.records import Build, Problem, Run, Status, Trial, now
from tiletune.core.values import Config, Shape, canonical
from tiletune.store import Store
from tiletune.store.db import rows
from tiletune.store.db.models import FinalsRow, ProblemRow, TrialRow, WinnerRow

TRIALS_PER_WINNER = 20
DEVICES = [
    Device(f"Load test {n}", ("sm_80", "sm_89", "sm_90", "gfx942")[n % 4], 100 + n, 2**17, 2**25) for n in range(10)
]
BUILDS = [Build("3.6.0", "0" * 16), Build("3.9.0", "0" * 16)]
RUN = Run("load test", "none", "none", "none", "load-test")
SPECS = {spec.name: spec for spec in snapshots.shipped().kernels if spec.name in ("blocksparse", "routing", "swiglu")}
CONFIGS = {kernel: list(grids.expand(spaces.space_of(kernel).grids)) for kernel in SPECS}
MOST_DRAWS = 200


def random_shape(chance: random.Random, kernel: str) -> Shape:
    def size(least: int, most: int) -> int:
        return round(2 ** chance.uniform(least, most))

    values: Shape = {"dtype": chance.choice(["bfloat16", "float16"])}
    if kernel == "swiglu":
        values |= {"rows": size(0, 16), "width": 64 * size(3, 9)}
    elif kernel == "routing":
        values |= {"tokens": size(0, 16), "experts": 8 * size(0, 6), "topk": chance.choice([2, 4, 6, 8])}
    else:
        values |= {name: 128 * size(1, 7) for name in "mnk"}
        values |= {"mode": chance.choice(["sdd", "dsd", "dds"]), "block": 2 ** chance.randint(4, 7)}
        values["density"] = round(chance.uniform(0.02, 0.6), 3)
    return SPECS[kernel].shape(values)


def random_problems(seed: int) -> Iterator[Problem]:
    chance = random.Random(seed)
    while True:
        kernel = chance.choice(list(SPECS))
        yield Problem(kernel, random_shape(chance, kernel), chance.choice(DEVICES), chance.choice(BUILDS))


def made_up_trial(chance: random.Random, samples: int = 7) -> Trial:
    config = {name: 2 ** chance.randint(4, 8) for name in ("TILE_M", "TILE_N", "TILE_K")}
    config |= {"num_warps": 2 ** chance.randint(1, 3), "num_stages": chance.randint(2, 5)}
    times = tuple(chance.uniform(10, 11) for _ in range(samples))
    return Trial(config, Status.OK, times, "graph", "cold", 1e6, 1e9, 2**15, check="0" * 32)


def allowed_config(chance: random.Random, problem: Problem) -> Config:
    space = spaces.space_of(problem.kernel)
    drawn = (chance.choice(CONFIGS[problem.kernel]) for _ in range(MOST_DRAWS))
    return next((each for each in drawn if space.constraint(each, problem.shape)), space.default(problem.shape))


def made_up_finalist(chance: random.Random, problem: Problem, samples: int = 7) -> Trial:
    """Its config is real, as lookups lend no winner that the kernel would refuse."""
    return dataclasses.replace(made_up_trial(chance, samples), config=allowed_config(chance, problem))


def fill(store: Store, winners: int, shared_shapes: bool = False) -> list[Problem]:
    """Writes rows in bulk, as a million trials through the store's own calls would take a quarter of an hour.

    With `shared_shapes`, every device and build has the same shapes, so that all of them can be compared.
    """
    for device in DEVICES:
        store.register(device, list(SPECS.values()))
    slots: dict[str, Problem] = {}
    drawn = random_problems(0)
    if shared_shapes:
        drawn = (
            Problem(each.kernel, each.shape, *where) for each in drawn for where in itertools.product(DEVICES, BUILDS)
        )
    for problem in itertools.takewhile(lambda _: len(slots) < winners, drawn):
        slots.setdefault(rows.slot_of(SPECS[problem.kernel], problem), problem)
    chance, numbered = random.Random(0), enumerate(slots.items(), 1)
    while batch := list(itertools.islice(numbered, 1000)):
        with store.database.writing() as session:
            device_ids = {device: rows.device_id(session, device) for device in DEVICES}
            tables: dict[type, list[dict[str, object]]] = {ProblemRow: [], FinalsRow: [], TrialRow: [], WinnerRow: []}
            rows.run_row(session, RUN)
            for number, (slot, problem) in batch:
                where = {"kernel": problem.kernel, "device_id": device_ids[problem.device], **vars(problem.build)}
                tables[ProblemRow].append({"id": number, "slot": slot, "shape": canonical(problem.shape), **where})
                trials = [rows.trial_columns(made_up_trial(chance)) for _ in range(TRIALS_PER_WINNER - 1)]
                trials.append(rows.trial_columns(made_up_finalist(chance, problem)))
                best, owner = trials[-1], {"problem_id": number, "run_id": RUN.id}
                tables[FinalsRow].append({"id": number, "uid": slot, "problem_id": number, "default_config": "{}"})
                tables[TrialRow] += [
                    trial | owner | {"created_at": now(), "finals_id": number if trial is best else None}
                    for trial in trials
                ]
                facts = {name: best[name] for name in ("config", "time_us", "shared_memory")}
                won = {"slot": slot, "finals_id": number, "default_time_us": chance.uniform(11, 12), "tuned_at": now()}
                tables[WinnerRow].append(owner | facts | won)
            for table, values in tables.items():
                session.connection().execute(insert(table), values)
    if store.database.path is None:
        with store.database.writing() as session:
            for table in ("problems", "finals"):
                session.execute(select(func.setval(func.pg_get_serial_sequence(table, "id"), winners)))
            session.connection().exec_driver_sql("ANALYZE")
    return list(slots.values())
