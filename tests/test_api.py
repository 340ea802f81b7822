"""The routes, on a real server process."""

import dataclasses

import pytest

from tests.processes import service, tiletune_json
from tests.records import H100, RUN, crown, problem, shape, timed
from tiletune.client import Client
from tiletune.core import snapshot
from tiletune.core.device import INTERPRETER
from tiletune.core.records import Status, Trial
from tiletune.store import Store

A, B = {"BLOCK": 2}, {"BLOCK": 3}
ASKED = {"kernel": "swiglu", "device": "NVIDIA H200", **shape()}
JOB = {"kernel": "swiglu", "device": "NVIDIA H200", "shapes": [shape()], "budget": 8}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    store = Store(str(tmp_path_factory.mktemp("api") / "tuned.db"))
    crown(store, A)
    crown(store, B, device=INTERPRETER)
    store.register(H100, [])
    store.add_trials(problem(), RUN, [timed(B, 4.0), Trial({"BLOCK": 4}, Status.CRASH, reason="boom")])
    return store


@pytest.fixture(scope="module")
def http(tuned):
    with service("serve", "--db", tuned.database.url) as client:
        yield client


def test_best_says_where_its_config_was_measured(http, tuned):
    revision = tuned.revision()
    assert http.get("/v1/best", params={**ASKED, "rows": 100, "dtype": "bf16", "device": "nvidia_h200"}).json() == {
        "kernel": "swiglu",
        "match": "exact",
        "config": A,
        "time_us": 2.0,
        "default_time_us": 3.0,
        "shape": shape(),
        "device": "NVIDIA H200",
        "build": {"triton": "3.6.0", "source": "aaaa"},
    }
    assert tuned.revision() == revision


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"triton": "3.9.0"}, "other_build"),
        ({"source": "edited"}, "other_build"),
        ({"rows": 300}, "nearest_shape"),
        ({"device": H100.name}, "similar_device"),
        ({"device": "NVIDIA H200 NVL", "arch": "9.0", "shared_memory": 232448}, "similar_device"),
        ({"device": "NVIDIA H200 NVL"}, "default"),
    ],
)
def test_tiers(http, change, match):
    answer = http.get("/v1/best", params={**ASKED, **change}).json()
    assert (answer["match"], answer["config"]) == (match, None if match == "default" else A)


@pytest.mark.parametrize("change", [{}, {"rows": 300}, {"device": H100.name}, {"device": "unknown"}])
def test_the_route_the_client_and_the_command_agree(http, tuned, change):
    asked = {**ASKED, **change}
    answer = http.get("/v1/best", params=asked).json()
    assert dataclasses.asdict(Client(http.url).best(**asked)) == answer
    words = ["best", asked.pop("kernel"), "--device", asked.pop("device"), *(f"{k}={v}" for k, v in asked.items())]
    assert tiletune_json(*words, "--url", http.url) == tiletune_json(*words, "--db", tuned.database.url) == answer


@pytest.mark.parametrize(
    ("change", "status", "named"),
    [
        ({"kernel": "gelu"}, 404, "blocksparse, routing, swiglu"),
        ({"rows": 0}, 422, "'rows'"),
        ({"rows": [1, 2]}, 422, "'rows'"),
        ({"width": 63}, 422, "'width'"),
        ({"dtype": "int7"}, 422, "'dtype'"),
        ({"colour": "red"}, 422, "'colour'"),
        ({"rows": None}, 422, "missing axis 'rows'"),
        ({"device": None}, 422, "device"),
    ],
)
def test_bad_lookups_name_their_cause(http, change, status, named):
    response = http.get("/v1/best", params={k: v for k, v in {**ASKED, **change}.items() if v is not None})
    assert response.status_code == status
    assert named in response.json()["detail"]


def test_a_snapshot_holds_a_devices_winners_and_follows_new_ones(store):
    crown(store, B, device=INTERPRETER)
    with service() as http:
        asked = {"device": "NVIDIA H200 NVL", "arch": "sm_90"}
        first = http.get("/v1/snapshot", params=asked)
        assert snapshot.decode(first.content).winners == []
        unchanged = {"If-None-Match": first.headers["ETag"]}
        assert http.get("/v1/snapshot", params=asked, headers=unchanged).status_code == 304
        winner = crown(store, A)
        assert snapshot.decode(http.get("/v1/snapshot", params=asked, headers=unchanged).content).winners == [winner]


@pytest.mark.parametrize(("route", "count"), [("devices", 3), ("kernels", 3), ("trials", 6)])
def test_lists_are_paged(http, route, count):
    whole, items, cursor = http.get(f"/v1/{route}").json(), [], 0
    while cursor is not None:
        page = http.get(f"/v1/{route}", params={"limit": 2, "cursor": cursor}).json()
        items, cursor = items + page["items"], page["next"]
    assert (items, len(items), whole["next"]) == (whole["items"], count, None)


def test_trials_can_be_filtered(http):
    (trial,) = http.get("/v1/trials", params={"kernel": "swiglu", "device": "nvidia h200", "status": "crash"}).json()[
        "items"
    ]
    assert (trial["reason"], trial["shape"], trial["run"]["driver"]) == ("boom", shape(), "580")
    assert http.get("/v1/trials", params={"kernel": "routing"}).json()["items"] == []


def test_a_job_is_submitted_once_listed_and_cancelled(http):
    job = http.post("/v1/jobs", json=JOB).json()
    assert (job["state"], job["progress"], job["shapes"]) == ("queued", {"shapes_done": 0, "trials": 0}, [shape()])
    assert http.post("/v1/jobs", json={**JOB, "device": "nvidia_h200", "shapes": [shape(dtype="bf16")]}).json() == job
    assert http.get(f"/v1/jobs/{job['id']}").json() == http.get("/v1/jobs").json()["items"][0] == job
    assert http.delete(f"/v1/jobs/{job['id']}").json()["state"] == "cancelled"
    assert http.post("/v1/jobs", json=JOB).json()["id"] != job["id"]
    assert http.get("/v1/jobs/999").status_code == 404


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"kernel": "gelu"}, 404),
        ({"shapes": []}, 422),
        ({"shapes": [shape(rows=-1)]}, 422),
        ({"budget": 0}, 422),
        ({"device": " "}, 422),
        ({"device": "x" * 2**21}, 413),
    ],
)
def test_bad_jobs_are_refused(http, change, status):
    assert http.post("/v1/jobs", json={**JOB, **change}).status_code == status


def test_the_front_page_keeps_users_text_as_text(http):
    http.post("/v1/jobs", json={**JOB, "device": "<script>alert(1)</script>"})
    page = http.get("/").text
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>" not in page
    assert "interpreter (not GPU timings)" in page
    assert "/v1/best" in http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    "header", [{"Host": "example.org"}, {"Origin": "http://example.org"}, {"X-Forwarded-For": "x"}]
)
def test_without_a_token_only_local_programs_are_served(http, header):
    assert http.get("/v1/devices", headers=header).status_code == 403


def test_a_token_applies_on_loopback_too(store, monkeypatch):
    crown(store, A)
    monkeypatch.setenv("TILETUNE_TOKEN", "secret")
    with service() as http:
        assert http.get("/healthz").status_code == 200
        assert http.get("/v1/devices").status_code == 401
        assert http.get("/v1/devices", headers={"Authorization": "Bearer guess"}).status_code == 401
        assert Client(http.url).best(**ASKED).config == A
