"""The service under load on loopback, on both databases and at two sizes. Needs wrk and PostgreSQL, and no GPU."""

import argparse
import contextlib
import dataclasses
import json
import operator
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from benchmarks import large_store
from benchmarks.harness import TILETUNE, run_json, table, write_report
from benchmarks.large_store import BUILDS, DEVICES, RUN, SPECS, made_up_finalist, made_up_trial, random_problems
from tests.support.postgres import Postgres
from tiletune.backends.http import HttpBackend
from tiletune.core.jobs import JobRequest, Offer
from tiletune.core.lookup.index import Match
from tiletune.core.lookup.view import View
from tiletune.core.records import Finals, Problem
from tiletune.store import Store

TOKEN = "load-test"
SHAPES = 10_000
ROUNDS, ROUND_SECONDS, CONNECTIONS = 9, 2, 32
SNAPSHOT_CLIENTS, RUSH_SECONDS = 200, 4
BATCHES, BATCH = 50, 100
# A worker on an H200 with every binary cached takes over 2 s for a shape of 64 configs.
UPLOADED_TRIALS, UPLOAD_SECONDS = 64, 1.0


@contextlib.contextmanager
def serving(command: Sequence[str]) -> Iterator[tuple[str, int]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["url"], process.pid
        finally:
            process.terminate()


def lookups(view: View, tuned: Sequence[Problem], match: Match, file: Path) -> Path:
    """Shapes of tuned buckets, or random ones with a tuned neighbour."""
    problems = iter(random.Random(1).choices(tuned, k=SHAPES)) if match is Match.EXACT else random_problems(1)
    paths: list[str] = []
    while len(paths) < SHAPES:
        if view.answer_for(problem := next(problems)).match is match:
            asked = {"kernel": problem.kernel, "device": problem.device.name, **vars(problem.build)}
            paths.append(f"/v1/best?{urlencode(asked | SPECS[problem.kernel].brief(problem.shape))}")
    file.write_text("\n".join(paths))
    return file


def wrk(url: str, paths: Path, connections: int = CONNECTIONS, seconds: int = ROUND_SECONDS) -> dict[str, float]:
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "-H", f"Authorization: Bearer {TOKEN}"]
    script = Path(__file__).with_name("cycle.lua")
    result: dict[str, float] = run_json(["wrk", *options, "-s", str(script), url, "--", str(paths)], os.environ, 60)[0]
    if result["errors"]:
        sys.exit(f"{result['errors']} lookups failed")
    return result


@contextlib.contextmanager
def a_worker_uploading(url: str, store: Store, seed: int) -> Iterator[None]:
    """All that a worker asks of the service, with a new winner each second."""
    stop, chance = threading.Event(), random.Random(seed)
    device, build = DEVICES[0], BUILDS[0]
    shapes = [large_store.random_shape(chance, "swiglu") for _ in range(100)]
    job = store.queue.submit(JobRequest("swiglu", device.name, shapes))

    def work(remote: HttpBackend) -> None:
        remote.enrol(Offer(RUN, device, [SPECS["swiglu"]], {"swiglu": build}))
        while not stop.is_set() and (lease := remote.claim(RUN.id)):
            problem = Problem("swiglu", lease.shape, device, build)
            remote.history(problem), remote.hints(problem), remote.renew(lease.token)
            for _ in range(UPLOADED_TRIALS):
                remote.add_trials(problem, RUN, [made_up_trial(chance)], lease=lease.token)
                time.sleep(UPLOAD_SECONDS / UPLOADED_TRIALS)
            finalists = tuple(made_up_finalist(chance, problem, 21) for _ in range(7))
            remote.add_finals(problem, RUN, Finals(finalists, finalists[0].config), lease=lease.token)
            remote.finish(lease.token, None)

    with contextlib.closing(HttpBackend(url, threading.Event())) as remote, ThreadPoolExecutor(1) as thread:
        working = thread.submit(work, remote)
        try:
            yield
        finally:
            stop.set()
        working.result()
    store.queue.cancel(job.id)


def snapshot_rush(url: str, paths: Path, encoding: str) -> dict[str, float]:
    """Lookups, while many clients fetch a snapshot that is not encoded yet."""
    headers = {"Authorization": f"Bearer {TOKEN}", "Accept-Encoding": encoding}
    request = urllib.request.Request(f"{url}/v1/snapshot?{urlencode({'device': DEVICES[0].name})}", headers=headers)
    opener, together = urllib.request.build_opener(urllib.request.ProxyHandler({})), threading.Barrier(SNAPSHOT_CLIENTS)

    def fetch() -> tuple[float, int]:
        together.wait()
        started, size = time.monotonic(), 0
        with opener.open(request, timeout=120) as response:
            while chunk := response.read(2**18):
                size += len(chunk)
        return time.monotonic() - started, size

    with ThreadPoolExecutor(SNAPSHOT_CLIENTS + 1) as threads:
        looking = threads.submit(wrk, url, paths, 4, RUSH_SECONDS)
        time.sleep(0.2)
        fetches = [threads.submit(fetch) for _ in range(SNAPSHOT_CLIENTS)]
        seconds, size = max(each.result() for each in fetches)
        return looking.result() | {"last_client_seconds": seconds, "bytes": size}


def trials_per_second(store_batch: Callable[..., object], seed: int) -> float:
    chance = random.Random(seed)
    batches = [[made_up_trial(chance) for _ in range(BATCH)] for _ in range(BATCHES)]
    started = time.monotonic()
    for batch, problem in zip(batches, random_problems(seed), strict=False):
        store_batch(problem, RUN, batch)
    return BATCHES * BATCH / (time.monotonic() - started)


def measure(database: str, winners: int, folder: Path) -> dict[str, Any]:
    store = Store(database)
    tuned, view = large_store.fill(store, winners), store.view()
    files = {match.value: lookups(view, tuned, match, folder / match) for match in (Match.EXACT, Match.NEAREST_SHAPE)}
    rates: dict[str, list[float]] = {name: [] for name in ("empty", *files)}
    with (
        contextlib.closing(store.database),
        serving([*TILETUNE, "serve", "--port=0", "--json", f"--db={database}"]) as (url, pid),
        serving([sys.executable, "-m", "benchmarks.empty_route"]) as (empty_url, _),
    ):
        for turn in range(ROUNDS):
            rates["empty"].append(wrk(empty_url, files["exact"])["per_second"])
            with a_worker_uploading(url, store, turn):
                for name, file in files.items():
                    rates[name].append(wrk(url, file)["per_second"])
        rushes = {}
        for number, encoding in enumerate(("gzip", "identity")):
            store.register(dataclasses.replace(DEVICES[0], name=f"Outdates the snapshot {number}"), [])
            rushes[encoding] = snapshot_rush(url, files["exact"], encoding)
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
        return {
            "rates": rates,
            "rushes": rushes,
            "peak_mb": int(peak) * 1024 / 1e6,
            "stored": statistics.median(trials_per_second(store.add_trials, 10 + turn) for turn in range(ROUNDS)),
        }


def column(found: dict[str, Any]) -> dict[str, str]:
    rates = {name: statistics.median(each) for name, each in found["rates"].items()}
    cells = {"empty route, per second": f"{rates.pop('empty'):,.0f}"}
    for name, rate in rates.items():
        # Paired by round, as the machine's speed drifts.
        share = statistics.median(map(operator.truediv, found["rates"][name], found["rates"]["empty"]))
        cells[f"`{name}` lookups"] = f"{rate:,.0f} ({share:.0%})"
    for name, rush in found["rushes"].items():
        cells[f"snapshots, {name}: size, last client"] = (
            f"{rush['bytes'] / 1e6:.2f} MB, {rush['last_client_seconds']:.1f} s"
        )
        cells[f"lookups meanwhile, {name}: rate, longest"] = f"{rush['per_second']:,.0f}, {rush['longest_ms']:.0f} ms"
    return cells | {"peak memory, MB": f"{found['peak_mb']:.0f}", "trials stored per second": f"{found['stored']:,.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--winners", nargs="+", type=int, default=[5000, 50_000], help="each comes with 20 trials")
    arguments, found = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name, Postgres() as server:
        os.environ.update(TILETUNE_TOKEN=TOKEN, XDG_DATA_HOME=name)
        for winners in arguments.winners:
            for kind, database in (("SQLite", f"{name}/{winners}.db"), ("PostgreSQL", server.new_database())):
                found[f"{kind}, {winners:,} winners"] = measure(database, winners, Path(name))
    columns = [column(each) for each in found.values()]
    rows = [(measure_name, *(cells[measure_name] for cells in columns)) for measure_name in columns[0]]
    machine = f"{len(os.sched_getaffinity(0))} cores, Python {sys.version.split()[0]}"
    write_report(arguments.output, "service_load", machine, found, table(("measure", *found), rows))


if __name__ == "__main__":
    main()
