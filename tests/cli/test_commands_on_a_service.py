"""`tune --url` and `import --url`."""

import dataclasses
import gzip
import io
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.in_process import service, tiletune, tiletune_json
from tests.support.records import H200, RUN, SPECS, problem, record_winner, served, timed
from tiletune.backends.http import HttpBackend
from tiletune.client import resolve
from tiletune.core.limits import LARGEST_BODY, LARGEST_IMPORT
from tiletune.core.snapshots import Form
from tiletune.store import Store

TINY = ["swiglu", "rows=4", "width=64", "dtype=float32"]
TOKENS = {"TILETUNE_TOKEN": "boss", "TILETUNE_WORKER_TOKENS": "worker", "TILETUNE_CLIENT_TOKENS": "reader"}


@pytest.fixture
def central(tmp_path, sqlite_template):
    """A service with a `store` of its own."""
    sqlite_template.copy_to(db := str(tmp_path / "central.db"))
    with service(db, tokens=TOKENS) as http:
        http.headers["Authorization"], http.store = "Bearer boss", Store(db)
        yield http
        http.store.close()


def exported(store):
    store.export(Form.TRIALS, (file := io.BytesIO()).write)
    return file.getvalue()


def test_tune_stores_in_the_service_and_programs_here_get_the_winner(central, monkeypatch):
    words = ["tune", *TINY, "--budget", 2, "--url", central.url]
    monkeypatch.setenv("TILETUNE_TOKEN", "reader")
    refused = tiletune(*words)
    assert (refused.returncode, "needs the worker role" in refused.stderr) == (2, True)

    monkeypatch.setenv("TILETUNE_TOKEN", "worker")
    (result,) = tiletune_json(*words)["results"]
    assert served(central.store) == [result["config"]]
    assert tiletune_json(*words)["results"][0]["measured"] == 0
    assert not Path(os.environ["TILETUNE_DB"]).exists()
    central.stop()
    answer = resolve("swiglu", **result["shape"])
    assert (answer.match, answer.config) == ("exact", result["config"])
    assert "cannot reach the service" in tiletune(*words).stderr


def test_tune_sends_a_programs_launches_to_the_service(central, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "scale.py"
    monkeypatch.setenv("TILETUNE_TOKEN", "worker")
    done = tiletune("tune", "--url", central.url, "--kernels", example, "--run", "--", sys.executable, example)
    assert done.returncode == 0, done.stderr
    assert [winner.problem.kernel for winner in central.store.view().winners] == ["scale"]
    assert subprocess.check_output([sys.executable, example], text=True) == "exact 2000.0\n"


def test_without_url_tune_says_that_the_service_gets_nothing(central, store, monkeypatch):
    monkeypatch.setenv("TILETUNE_URL", central.url)
    done = tiletune("tune", *TINY, "--budget", 1)
    (told,) = (line for line in done.stderr.splitlines() if "TILETUNE_URL" in line)
    assert (store.name in told, len(served(store)), served(central.store)) == (True, 1, [])


def test_an_older_declaration_takes_no_axis_away_from_the_fleet(central, monkeypatch):
    monkeypatch.setenv("TILETUNE_TOKEN", "worker")
    spec, backend = SPECS["swiglu"], HttpBackend(central.url)
    for each in (spec, dataclasses.replace(spec, axes=spec.axes[:-1])):
        backend.register(H200, [each])
    assert spec in backend.specs()


def test_import_needs_the_operator_and_takes_more_than_any_other_request(central, store, tmp_path, monkeypatch):
    record_winner(store, {"BLOCK": 2})
    chance = random.Random(0)
    trials = [timed({"BLOCK": block}, *(chance.uniform(1, 9) for _ in range(1000))) for block in range(3, 153)]
    store.add_trials(problem(), RUN, trials)
    tiletune_json("export", file := tmp_path / "all.json.gz", "--trials")
    assert file.stat().st_size > LARGEST_BODY

    monkeypatch.setenv("TILETUNE_TOKEN", "worker")
    refused = tiletune("import", file, "--url", central.url)
    assert (refused.returncode, "needs the operator role" in refused.stderr, served(central.store)) == (2, True, [])
    monkeypatch.setenv("TILETUNE_TOKEN", "boss")
    monkeypatch.setenv("TILETUNE_URL", central.url)
    assert f"New in {store.name}: 0 winners" in tiletune("import", file).stdout
    monkeypatch.delenv("TILETUNE_DB")
    assert f"New in {central.url}: 1 winners, 152 trials" in tiletune("import", file).stdout
    assert exported(central.store) == exported(store)


def test_a_damaged_upload_changes_nothing(central, store, tmp_path, monkeypatch):
    record_winner(store, {"BLOCK": 2})
    content, before = exported(store), central.store.revision()
    monkeypatch.setenv("TILETUNE_TOKEN", "boss")
    for damaged in (content[:-50], gzip.compress(content)[:-4], content.replace(b'"BLOCK":2', b'"BLOCK":9', 1), b""):
        (file := tmp_path / "damaged.json").write_bytes(damaged)
        done = tiletune("import", file, "--url", central.url)
        assert (done.returncode, "nothing was imported" in done.stderr) == (2, True)
        assert central.post("/v1/import", content=damaged).status_code == 422
    assert (central.store.revision(), central.store.list_trials(0, 1)) == (before, [])
    assert central.post("/v1/import", content=content).json()["winners"] == 1


def test_a_file_over_the_limit_is_refused_packed_or_not(central, tmp_path, monkeypatch):
    with socket.create_connection((central.base_url.host, central.base_url.port), timeout=30) as connection:
        headers = f"Host: localhost\r\nAuthorization: Bearer boss\r\nContent-Length: {LARGEST_IMPORT + 1}"
        connection.sendall(f"POST /v1/import HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"

    for module in ("api.routes.imports", "cli.commands.transfer"):
        monkeypatch.setattr(f"tiletune.{module}.LARGEST_IMPORT", 2**20)
    # Its end is missing, which only a reader that went on past the limit would notice.
    packed = gzip.compress(b" " * 2**22)[:-4]
    refusal = central.post("/v1/import", content=packed)
    assert (refusal.status_code, "more than 1 MiB" in refusal.text) == (413, True)
    for content in (packed, b" " * 2**21):
        (file := tmp_path / "large.json").write_bytes(content)
        done = tiletune("import", file, "--url", central.url)
        assert (done.returncode, "more than 1 MiB" in done.stderr, "with --db" in done.stderr) == (2, True, True)
