import dataclasses
import gzip
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.records import BUILD, H100, H200, RUN, SPECS, crown, finals, problem, shape, timed
from tiletune.client import Client, disk_cache
from tiletune.core import snapshot
from tiletune.core.errors import BadInput
from tiletune.core.jobs import Progress
from tiletune.core.records import Finals, Status, Trial
from tiletune.store import Store, jobs
from tiletune.store.models import Base
from tiletune.store.schema import known_revisions

A, B = {"BLOCK": 2}, {"BLOCK": 3}


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def served(store):
    return [winner.config for winner in store.view().winners]


def test_the_migrations_give_the_models_schema(store):
    with store.database.reading() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []


@pytest.mark.parametrize("revision", known_revisions())
def test_a_database_of_each_revision_opens_whole(revision, tmp_path):
    """Each holds a real sweep on an H200, and a queued job."""
    path = tmp_path / "old 100%.db"
    path.write_bytes(gzip.decompress((Path(__file__).parent / "data" / f"schema_{revision}.db.gz").read_bytes()))
    ((trials,),) = sql(path, "SELECT count(*) FROM trials")
    store = Store(str(path))
    assert len(store.list_trials(0, 10_000)) == trials > 100
    assert store.view().best("swiglu", shape(), H200).match == "exact"
    assert store.claim(H200, ["swiglu"]).job.shapes == [shape(rows=1024)]


def test_processes_that_open_a_new_database_together_all_succeed(tmp_path):
    program = "import sys, alembic.command; from tiletune.store import Store; print(flush=True); input(); Store()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(5)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [process.communicate() and process.returncode for process in processes] == [0] * 5


@pytest.mark.parametrize(
    ("statement", "message"),
    [("UPDATE alembic_version SET version_num = '9999'", "newer release"), ("DROP TABLE alembic_version", "another")],
)
def test_a_database_that_is_not_ours_to_change_is_refused_untouched(store, statement, message):
    path = store.database.path
    store.database.close()
    sql(path, statement)
    before = path.read_bytes()
    with pytest.raises(BadInput, match=message):
        Store(str(path))
    assert path.read_bytes() == before


def test_a_read_only_database_is_noticed_before_any_work(store):
    store.database.close()
    content = bytearray(store.database.path.read_bytes())
    content[18] = 3  # SQLite opens a file with a later write version read-only, also for root.
    store.database.path.write_bytes(content)
    with pytest.raises(BadInput, match=r"cannot use the database .* readonly"):
        Store().database.check_writable()


def test_trials_come_back_as_they_went_in_and_only_once(store):
    store.register(H200, [SPECS["swiglu"]])
    trials = [timed(A, 1.5, 2.5), Trial({"x": "'); DROP TABLE trials; --"}, Status.CRASH, reason="boom")]
    for _ in range(2):
        store.add_trials(problem(), RUN, trials)
    assert store.history(problem()).trials == trials
    assert store.history(problem(rows=100)).trials == []


def test_a_crash_log_with_any_bytes_is_stored(store):
    store.register(H200, [SPECS["swiglu"]])
    store.add_trials(problem(), RUN, [Trial(A, Status.CRASH, reason="a\0b\udcff")])
    assert store.history(problem()).trials[0].reason == "a\\0b?"


@pytest.mark.parametrize("samples", [(float("nan"),), (-1.0,), (float("inf"),), ()])
def test_impossible_timings_are_refused(store, samples):
    store.register(H200, [SPECS["swiglu"]])
    with pytest.raises(BadInput):
        store.add_trials(problem(), RUN, [timed(A, *samples)])


def test_a_bucket_has_one_winner_and_keeps_its_history(store):
    crown(store, A)
    latest = crown(store, B, rows=100)
    assert (latest.time_us, latest.default_time_us) == (2.0, 3.0)
    assert store.view().winners == [latest]
    assert store.history(problem()).incumbent == B
    assert sql(store.database.path, "SELECT count(*) FROM winners") == [(2,)]


def test_the_same_finals_again_change_nothing(store):
    store.register(H200, [SPECS["swiglu"]])
    held = finals(A)
    first, revision = store.add_finals(problem(), RUN, held), store.revision()
    store.register(H200, [SPECS["swiglu"]])
    assert (store.add_finals(problem(), RUN, held), store.revision()) == (first, revision)
    assert store.history(problem()).finals == [held]


def test_a_winner_found_wrong_anywhere_in_its_bucket_is_withdrawn(store):
    crown(store, A)
    store.add_trials(problem(rows=100), RUN, [Trial(B, Status.WRONG)])
    assert served(store) == [A]
    revision = store.revision()
    store.add_trials(problem(rows=100), RUN, [Trial(A, Status.WRONG)])
    assert served(store) == []
    assert store.revision() > revision


@pytest.mark.parametrize("status", [Status.WRONG, Status.CRASH])
def test_a_bucket_never_borrows_a_config_that_failed_in_it(store, status):
    def answers():
        disk_cache.write(H200, "database", snapshot.encode(store.view().snapshot(H200)))
        local = Client().best("swiglu", device=H200.name, **shape(rows=64))
        return {store.view().best("swiglu", shape(rows=64), H200).match, local.match}

    crown(store, A)
    store.add_trials(problem(rows=50), RUN, [Trial(A, status)])
    assert (answers(), served(store)) == ({"default"}, [A])
    store.add_trials(problem(rows=50), RUN, [timed(A, 1.0)])
    assert answers() == {"nearest_shape"}


def test_lookups_follow_a_reverted_edit(store):
    crown(store, A)
    crown(store, B, build=dataclasses.replace(BUILD, source="edited"))
    store.add_finals(problem(), RUN, store.history(problem()).finals[0])
    assert store.view().best("swiglu", shape(), H200).config == A


def test_finals_on_a_busy_card_do_not_unseat_a_winner_from_a_quiet_one(store):
    quiet = crown(store, A)
    trials = [dataclasses.replace(timed(config, time), disturbed="shared") for config, time in ((A, 9.0), (B, 1.0))]
    assert store.add_finals(problem(), RUN, Finals(tuple(trials), A, A)) == quiet


def test_hints_come_from_other_builds_similar_devices_and_neighbours(store):
    crown(store, {"from": "neighbour"}, rows=512)
    crown(store, {"from": "similar device"}, device=H100)
    crown(store, {"from": "other build"}, build=dataclasses.replace(BUILD, source="bbbb"))
    crown(store, {"from": "other dtype"}, dtype="float32")
    assert [hint["from"] for hint in store.hints(problem()) if "from" in hint] == [
        "other build",
        "similar device",
        "neighbour",
    ]


def test_each_job_is_claimed_once_by_a_worker_that_can_run_it(store):
    submitted = [store.submit("swiglu", "nvidia_h200", [shape(rows=rows)], None).id for rows in range(1, 41)]
    assert store.claim(H100, ["swiglu"]) is None
    assert store.claim(H200, ["routing"]) is None
    claimed = []

    def work():
        own = Store()
        while lease := own.claim(H200, ["swiglu"]):
            claimed.append(lease.job.id)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(claimed) == submitted


def test_a_dead_workers_job_is_taken_up_again_but_not_for_ever(store, monkeypatch):
    monkeypatch.setattr(jobs, "LEASE_SECONDS", -1)
    job = store.submit("swiglu", H200.name, [shape()], None)
    first, second = (store.claim(H200, ["swiglu"]) for _ in range(2))
    store.finish(first, Progress(1, 5), None)
    assert not store.renew(first, Progress())
    assert (second.job.id, store.job(job.id).state) == (job.id, "running")
    assert store.claim(H200, ["swiglu"])
    assert store.claim(H200, ["swiglu"]) is None
    assert store.job(job.id).state == "failed"


def test_a_cancelled_job_stays_cancelled(store):
    job = store.submit("swiglu", H200.name, [shape()], None)
    lease = store.claim(H200, ["swiglu"])
    store.cancel(job.id)
    assert not store.renew(lease, Progress())
    store.release(lease)
    store.finish(lease, Progress(), None)
    assert store.job(job.id).state == "cancelled"
