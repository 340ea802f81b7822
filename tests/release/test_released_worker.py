"""A released worker's requests, as `record_worker.py` saved them, get the answers that its own service gave."""

import json

import pytest

from tests.release.saved import saved
from tests.support.in_process import service
from tiletune.core import codec
from tiletune.core.records import Problem, Run, Status, Trial

# Only their types must stay.
VARYING = {"token", "tuned_at", "created_at", "waiting"}


def as_read(answer, recorded):
    """A released worker ignores the fields that were added since."""
    if isinstance(answer, list) and isinstance(recorded, list) and len(answer) == len(recorded):
        return list(map(as_read, answer, recorded))
    if not (isinstance(answer, dict) and isinstance(recorded, dict)):
        return answer
    return {
        name: old if name in VARYING and type(answer[name]) is type(old) else as_read(answer[name], old)
        for name, old in recorded.items()
    }


@pytest.fixture
def http(store):
    with service() as running:
        yield running


@pytest.mark.parametrize("is_disputed", [False, True], ids=["alone", "beside a tuner that disputes a config"])
def test_a_released_worker_does_its_jobs(store, http, is_disputed):
    """It fails on the status `disputed`, so a dispute may show only in fields that it does not know."""
    tokens, disputes_sent = {}, 0
    for exchange in json.loads(saved("worker.json")):
        route, body, recorded = exchange["route"], exchange["body"], exchange["answer"]
        for old, new in tokens.items():
            body = body.replace(old, new)
        response = http.request(exchange["method"], route, content=body, headers={"Content-Type": "application/json"})
        assert response.is_success, (route, response.text)
        answer = response.json()
        assert as_read(answer, recorded) == recorded, route

        if route.endswith("/claim") and recorded:
            tokens[recorded["token"]] = answer["token"]
        elif route.endswith("/history"):
            disputes_sent += len(answer["disputes"])
        elif route.endswith("/trials") and is_disputed:
            problem = codec.revive(Problem, json.loads(body)["problem"])
            store.add_trials(problem, Run("GPU-2", "1", "1", "1"), [Trial({"BLOCK": 32}, Status.DISPUTED)])

    assert [(job.state, job.progress.shapes_done) for job in store.jobs(None, 9)] == [("failed", 3), ("done", 2)]
    assert (len(store.view().winners), store.workers(), bool(disputes_sent)) == (2, [], is_disputed)
