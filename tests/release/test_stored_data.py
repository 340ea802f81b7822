"""A released database, its exports and a worker's outbox keep their meaning."""

import contextlib
import os
import shutil
import sqlite3
import threading

import pytest

from tests.release import record
from tests.release.saved import FOLDER, saved
from tests.support import in_process
from tests.support.processes import eventually
from tests.support.records import H200
from tiletune.backends.http import HttpBackend
from tiletune.core import codec, snapshots
from tiletune.core.snapshots import Form
from tiletune.store import Store

DIGESTS = [
    "SELECT slot FROM problems",
    "SELECT request FROM jobs",
    "SELECT key FROM misses",
    "SELECT spec FROM kernels",
    "SELECT builds FROM workers",
]


@pytest.fixture
def released(tmp_path):
    (path := tmp_path / "released.db").write_bytes(saved("tiletune.db"))
    opened = Store(str(path))
    yield opened
    opened.database.close()


def served(store, n):
    answer = store.view().best(record.SPEC.name, record.shape(n), H200)
    return answer.config if answer.match == "exact" else None


@pytest.mark.parametrize("form", [Form.WINNERS, Form.TRIALS, Form.CSV])
def test_a_released_database_exports_the_same_bytes(released, form):
    assert record.exported(released, form) == saved(f"export_{form}")


def test_a_released_database_keeps_its_winners_pins_faults_and_jobs(released):
    assert [served(released, n) for n in (100, 200, 400, 800)] == [{"BLOCK": 2}, {"BLOCK": 3}, {"BLOCK": 2}, None]
    assert [pin.problem for pin in released.view().pins] == [record.problem(200)]
    faults = released.view().snapshot(H200).faults
    assert sorted((fault.config["BLOCK"], fault.status) for fault in faults) == [(5, "wrong"), (6, "crash")]
    jobs = [(job.origin, job.state, job.reports) for job in released.queue.jobs(None, 10)]
    assert jobs == [("miss", "queued", 2), ("request", "queued", 0), ("request", "running", 0)]
    released.set_withdrawn(record.SICK_RUN.card, False)
    assert served(released, 800) == {"BLOCK": 4}


@pytest.mark.parametrize("form", [Form.WINNERS, Form.TRIALS])
def test_a_released_export_is_imported_whole(store, form):
    store.merge(snapshots.decode_archive(saved(f"export_{form}")))
    assert record.exported(store, form) == saved(f"export_{form}")


def test_the_same_records_get_the_released_digests(released, store):
    def digests(path):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            return {query: sorted(connection.execute(query)) for query in DIGESTS}

    record.fill(store)
    expected = digests(released.database.path)
    assert all(expected.values())
    assert digests(store.database.path) == expected


def test_a_released_outbox_is_found_and_delivered(released, monkeypatch):
    def call(url, method, route, body, timeout):
        answer = running.request(method, route, content=codec.dumps(body), headers={"Content-Type": "application/json"})
        statuses.append(answer.status_code)
        return answer.json()

    statuses = []
    monkeypatch.setattr("tiletune.client.winners.http.call", call)
    shutil.copytree(FOLDER / "data_home", os.environ["XDG_DATA_HOME"])
    released.queue.extend_leases(600)
    with (
        in_process.service(released.database.url) as running,
        contextlib.closing(HttpBackend(record.URL, threading.Event())),
    ):
        eventually(lambda: len(statuses) == 3, 30)
    assert statuses == [200] * 3
    job = released.queue.job(1)
    assert (job.state, job.progress.trials, served(released, 1600)) == ("done", 2, {"BLOCK": 7})
