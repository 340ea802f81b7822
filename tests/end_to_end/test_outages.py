"""A fleet under fire, and several services on one database."""

import contextlib
import itertools
import random
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import httpx
import pytest
from sqlalchemy import select

from tests.conftest import new_postgres
from tests.support.in_process import service
from tests.support.postgres import free_port
from tests.support.processes import COMMAND, eventually
from tests.support.records import H200, enrolled, record_winner, shape, submit
from tiletune.core import snapshots
from tiletune.core.folders import data_folder
from tiletune.core.jobs import JobRequest
from tiletune.store import Store
from tiletune.store.db.queue_models import JobRow

SEED = 4
LEASE_SECONDS = 4
ASKED = {"kernel": "swiglu", "device": H200.name, **shape()}
ENDED_JOBS = select(JobRow.__table__).where(JobRow.ended_at.is_not(None))


class Fleet:
    def __init__(self, database, server, folder, stack, size):
        self.url, self.journal = f"http://127.0.0.1:{(port := free_port())}", folder / "journal"
        self._server, self._stack, self._seeds = server, stack, itertools.count(SEED)
        self._serve = [*COMMAND, "serve", f"--port={port}", f"--lease-seconds={LEASE_SECONDS}", f"--db={database}"]
        self.log = stack.enter_context((folder / "log").open("a+"))
        self._service = self._start(self._serve)
        self.workers = [self._new_worker() for _ in range(size)]

    def kill_worker(self, index):
        self.workers[index].kill()
        self.workers[index] = self._new_worker()

    def freeze_worker(self, index):
        """For longer than its lease, so that it wakes up with a successor."""
        self.workers[index].send_signal(signal.SIGSTOP)
        (thaw := threading.Timer(2 * LEASE_SECONDS, self.workers[index].send_signal, [signal.SIGCONT])).start()
        self._stack.callback(thaw.join)

    def kill_service(self, _):
        self._service.kill()
        self._service.wait()
        self._service = self._start(self._serve)
        eventually(self._is_serving)

    def restart_database(self, _):
        if self._server:
            self._server.crash()
            self._server.start()

    def close(self):
        """Returns the exit codes. A thawed worker still adds trials after the last job has ended."""
        self.journal.with_suffix(".closing").touch()
        return [worker.wait(180) for worker in self.workers]

    def _is_serving(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/healthz", trust_env=False).is_success

    def _new_worker(self):
        return self._start(
            [sys.executable, "-m", "tests.support.scripted_worker", self.url, str(next(self._seeds)), self.journal]
        )

    def _start(self, command):
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=self.log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
@pytest.mark.parametrize(
    ("size", "count", "kills", "outages", "freezes"),
    [pytest.param(4, 60, 3, 1, 1, id="short"), pytest.param(8, 200, 10, 3, 2, id="long", marks=pytest.mark.exhaustive)],
)
def test_every_job_ends_once_and_no_acknowledged_trial_is_lost_or_doubled(
    kind, size, count, kills, outages, freezes, tmp_path
):
    chance, endings = random.Random(SEED), {}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(new_postgres()) if kind == "postgresql" else None
        store = Store(database := server.new_database() if server else str(tmp_path / "fleet.db"))
        stack.callback(store.database.close)
        widths = itertools.count(2, 2)
        shapes = ([shape(width=next(widths)) for _ in range(chance.choice([1, 1, 1, 2]))] for _ in range(count))
        submitted = [store.queue.submit(JobRequest("swiglu", H200.name, each)) for each in shapes]
        fleet = Fleet(database, server, tmp_path, stack, size)

        def ended():
            # Bare rows: describing all jobs at each poll would take as much time as the fleet's work.
            with store.database.reading() as session:
                rows = {row.id: row for row in session.execute(ENDED_JOBS)}
            assert {job: rows.get(job) for job in endings} == endings, "a job changed after its end"
            endings.update(rows)
            return len(endings)

        blows = [fleet.kill_worker] * kills + [fleet.freeze_worker] * freezes
        blows += [fleet.kill_service, fleet.restart_database] * outages
        chance.shuffle(blows)
        # Paced by progress, so that every blow lands on a busy fleet, on a machine of any speed.
        for number, blow in enumerate(blows, 1):
            eventually(lambda: ended() >= number * count // (len(blows) + 4))  # noqa: B023
            blow(chance.randrange(size))
        eventually(lambda: ended() == count)
        assert fleet.close() == [0] * size
        assert (ended(), list(data_folder().glob("outbox/*/*/*.json"))) == (count, [])

        stored = store.list_trials(0, 10**6)
        assert set(fleet.journal.read_text().split()) <= {each.trial.id for each in stored}
        marks = Counter(each.trial.config["mark"] for each in stored if "mark" in each.trial.config)
        assert (set(marks.values()), sum(store.count_trials().values())) == ({1}, len(stored))
        jobs = {job.id: job for job in store.queue.jobs(None, count + 1)}
        assert [(jobs[job.id].state, jobs[job.id].progress.shapes_done) for job in submitted] == [
            ("done", len(job.shapes)) for job in submitted
        ]
        in_time = {each.trial.config.get("mark") for each in stored if each.in_finals and not each.late}
        winners = store.view().winners
        assert (len(winners), {winner.config["mark"] for winner in winners} <= in_time) == (next(widths) // 2 - 1, True)
        with httpx.Client(base_url=fleet.url, trust_env=False) as http:
            served = http.get("/v1/snapshot", params={"device": H200.name}).content
        assert served == snapshots.encode(store.view().snapshot(H200))
        fleet.log.seek(0)
        assert "Traceback" not in (log := fleet.log.read()), log
        assert "set aside" not in log


def test_services_on_one_database_agree(either_database, store):
    record_winner(store, {"BLOCK": 2})
    with service() as first, service() as second:
        pin = {"kernel": "swiglu", "device": H200.name, "shape": shape(), "config": {"BLOCK": 1}}
        assert first.put("/v1/pins", json=pin).json()["config"] == {"BLOCK": 1}
        eventually(lambda: second.get("/v1/best", params=ASKED).json()["config"] == {"BLOCK": 1}, 30)
        tags = {http.get("/v1/snapshot", params={"device": H200.name}).headers["ETag"] for http in (first, second)}
        request = {"kernel": "swiglu", "device": H200.name, "shapes": [shape()]}
        assert len(tags) == len({http.post("/v1/jobs", json=request).json()["id"] for http in (first, second)}) == 1


def test_lookups_outlast_the_database():
    with new_postgres() as server:
        record_winner(store := Store(url := server.new_database()), {"BLOCK": 2})
        with service(url) as http:
            server.crash()
            routes = ("/healthz", "/v1/jobs", "/v1/best", "/v1/snapshot", "/metrics")
            assert [http.get(route, params=ASKED).status_code for route in routes] == [503, 503, 200, 200, 200]
            assert "tiletune_database_up 0" in http.get("/metrics").text
            server.start()
            record_winner(store, {"BLOCK": 3})
            eventually(lambda: http.get("/v1/best", params=ASKED).json()["config"] == {"BLOCK": 3}, 30)
        store.database.close()


def test_a_lease_that_ran_out_while_no_service_was_up_is_kept(either_database):
    with contextlib.closing((store := Store(lease_seconds=-1)).database):
        submit(store)
        lease, other = store.claim(enrolled(store).id), enrolled(store)
        with service() as http:
            assert http.post("/v1/work/claim", json={"worker": other.id}).json() is None
            assert http.post("/v1/work/renew", json={"token": lease.token}).json() is True
