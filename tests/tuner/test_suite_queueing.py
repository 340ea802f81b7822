"""Which shapes of its suite a worker queues when it starts, on a database or through a service."""

import contextlib
import dataclasses
import threading
from types import SimpleNamespace

import pytest

from tests.release.interface import ask
from tests.support.records import BUILD, H200, RUN, SPECS, problem, record_winner, shape, timed
from tiletune.api.app import create_app
from tiletune.backends.http import HttpBackend
from tiletune.core import codec, snapshots
from tiletune.core.records import SHIPPED_HOST, Status, Trial
from tiletune.core.snapshots import Form
from tiletune.store import Store
from tiletune.tuner.queueing import queue_suite

A, B = {"BLOCK": 2}, {"BLOCK": 3}


@pytest.fixture(params=["database", "service"])
def start(request, store, monkeypatch):
    """Queues a suite of rows=4 and rows=64, and returns the rows of all jobs."""

    def call(url, method, route, body, timeout):
        return ask(app, method, route, content=codec.dumps(body), headers={"Content-Type": "application/json"}).json()

    def queued(build=BUILD):
        suite = [{name: [value] for name, value in shape().items()} | {"rows": [4, 64]}]
        kernel = SimpleNamespace(name="swiglu", spec=SPECS["swiglu"], build=build, suites={"starter": suite})
        kernel.parse_shape = kernel.spec.shape
        queue_suite(backend, H200, [kernel], "starter")
        return sorted(job.shapes[0]["rows"] for job in store.queue.jobs(None, 10))

    store.register(H200, [SPECS["swiglu"]])
    if request.param == "database":
        backend = store
        yield queued
    else:
        app, url = create_app(store, {}), "http://127.0.0.1"
        monkeypatch.setattr("tiletune.client.winners.http.call", call)
        with contextlib.closing(HttpBackend(url, threading.Event())) as backend:
            yield queued


def test_a_tuned_suite_is_not_queued_again_but_a_new_build_is(store, start):
    for rows, config in ((4, A), (64, A), (3, B)):
        record_winner(store, config, rows=rows)
    store.set_pin(problem(rows=64), A)
    assert start() == []
    assert start(dataclasses.replace(BUILD, source="edited")) == [4, 64]


def test_an_interrupted_shape_is_queued_once(store, start):
    record_winner(store, A, rows=4)
    store.add_trials(problem(rows=64), RUN, [timed(A, 2.0)])
    assert start() == start() == [64]


def test_a_shape_that_lost_its_winner_is_queued(store, start):
    for rows in (4, 64):
        record_winner(store, A, rows=rows)
    store.add_trials(problem(rows=3), RUN, [Trial(A, Status.WRONG)])
    assert start() == [4]


def test_shipped_winners_spare_no_tuning_and_merging_them_again_undoes_none(store, start, tmp_path):
    pieces, elsewhere = [], Store(str(tmp_path / "shipped.db"))
    with contextlib.closing(elsewhere.database):
        for rows in (4, 64):
            record_winner(elsewhere, A, dataclasses.replace(RUN, id="shipped", host=SHIPPED_HOST), rows=rows)
        elsewhere.export(Form.TRIALS, pieces.append)
    store.merge(snapshots.decode_archive(b"".join(pieces)))
    for rows in (4, 3):
        record_winner(store, B, rows=rows)
    store.merge(snapshots.decode_archive(b"".join(pieces)))
    assert start() == [64]
    assert {winner.problem.shape["rows"]: winner.config for winner in store.view().winners} == {3: B, 64: A}
