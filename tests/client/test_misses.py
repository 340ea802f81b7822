"""How programs report misses, and what the service makes of a report."""

import dataclasses
import os
import subprocess
import sys

import pytest

from tests.support.in_process import service
from tests.support.postgres import free_port
from tests.support.processes import eventually
from tests.support.programs import SMALL
from tests.support.records import BUILD, H200, record_winner, shape
from tiletune.client import Client, resolve
from tiletune.client.device import probe
from tiletune.client.winners import miss_reporter
from tiletune.core.misses import Miss
from tiletune.kernels.swiglu.tuning import SWIGLU

MISS = {"kernel": "swiglu", "device": "nvidia_h200", "shape": shape(), "build": dataclasses.asdict(BUILD)}


def jobs(store):
    return sorted((job.shapes[0]["width"], job.reports) for job in store.queue.jobs(None, 1000))


def test_a_report_is_judged_miss_by_miss(store):
    record_winner(store, {"BLOCK": 2})
    upgraded = MISS | {"build": {"triton": "3.9.0", "source": "aaaa"}}
    reported = [MISS, MISS | {"kernel": "gelu"}, MISS | {"shape": shape(rows=0)}, upgraded, MISS | {"unusable": True}]
    with service() as http:
        receipt = http.post("/v1/misses", json={"misses": reported}).json()
        assert http.post("/v1/misses", json={"misses": [MISS] * 101}).status_code == 422
    assert receipt["accepted"] == 2
    assert [reason[:12] for reason in receipt["ignored"]] == ["it has an ex", "unknown kern", "axis 'rows' "]
    assert {(job.device, job.build.triton) for job in store.queue.jobs(None, 10)} == {
        (H200.name, "3.6.0"),
        (H200.name, "3.9.0"),
    }


def test_a_process_reports_each_bucket_once_also_after_a_fork_and_at_its_exit(store):
    program = """
import multiprocessing
from tiletune.client import Client
def ask(width):
    for rows in range(65, 129):
        Client().best("swiglu", device="NVIDIA H200", rows=rows, width=width, dtype="bf16")
ask(2)
multiprocessing.get_context("fork").Process(target=ask, args=[4]).start()
"""
    with service() as http:
        for reporting in ("1", "0", "1"):
            environment = os.environ | {"TILETUNE_URL": http.url, "TILETUNE_REPORT_MISSES": reporting}
            subprocess.run([sys.executable, "-W", "ignore", "-c", program], env=environment, check=True)
        eventually(lambda: jobs(store) == [(2, 2), (4, 2)], 30)


def test_an_older_builds_winner_and_an_unusable_one_are_retuned_and_a_hit_is_not(store, monkeypatch):
    here = {"device": probe(), "build": SWIGLU.build}
    record_winner(store, SWIGLU.default(SMALL), **here, width=2)
    record_winner(store, SWIGLU.default(SMALL), device=probe(), width=64)
    record_winner(store, {"BLOCK": "no longer in the space"}, **here, width=4096)
    with service() as http:
        monkeypatch.setenv("TILETUNE_URL", http.url)
        matches = [resolve("swiglu", **shape(width=width)).match for width in (2, 64, 4096)]
        eventually(lambda: jobs(store) == [(64, 1), (4096, 1)], 30)
    assert matches == ["exact", "other_build", "default"]
    assert {job.build for job in store.queue.jobs(None, 10)} == {SWIGLU.build}


def test_misses_wait_for_a_service_that_is_down_and_are_bounded(store, monkeypatch):
    monkeypatch.setattr(miss_reporter, "MOST_PENDING", 3)
    monkeypatch.setattr(miss_reporter, "GATHER_SECONDS", 0.01)
    url = f"http://127.0.0.1:{(port := free_port())}"
    with pytest.warns(UserWarning, match="cached and default") as warned:
        Client(url).best("swiglu", device=H200.name, **shape(width=2))
    for width in range(4, 20, 2):
        miss_reporter.report(url, str(width), Miss("swiglu", H200.name, shape(width=width)))
    with service(port=port):
        eventually(lambda: jobs(store) == [(2, 1), (4, 1), (6, 1)], 60)
    assert len(warned) == 1
