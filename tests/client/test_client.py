"""What a running program gets, and what it is spared."""

import dataclasses
import gzip
import json
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from triton.runtime.errors import OutOfResources

from tests.support.in_process import service
from tests.support.programs import SMALL, cache, config, fake_service, here, launched_block, resealed
from tests.support.records import ALLOWED, H200, SPECS, problem, record_winner, shape, winner
from tiletune.client import Client, explain, refresh, resolve, resolver, runtime
from tiletune.client.winners import disk_cache
from tiletune.client.winners import http as http_client
from tiletune.core import snapshots
from tiletune.core.errors import BadInput, Unavailable
from tiletune.core.folders import cache_folder
from tiletune.core.records import Fault, Status
from tiletune.kernels.swiglu.tuning import SWIGLU


def test_a_bucket_keeps_its_served_config_until_a_refresh(store, device, monkeypatch):
    record_winner(store, config(256), **here())
    cache(winner(config(4096), **here()))
    with service() as http:
        monkeypatch.setenv("TILETUNE_URL", http.url)
        assert (launched_block(device), resolve("swiglu", **SMALL).match) == (256, "exact")
        record_winner(store, config(1024), **here())
        assert launched_block(device, rows=7) == 256
        refresh()
        assert launched_block(device) == 1024
    assert launched_block(device, config=config(2048)) == 2048
    refresh()
    with pytest.warns(UserWarning, match="cached and default configs"):
        assert launched_block(device) == 1024


def test_with_nothing_tuned_the_default_is_launched(device):
    assert (launched_block(device), resolve("swiglu", **SMALL).match) == (512, "default")


@pytest.mark.parametrize("stale", [config(3), config(128), config(256.0), {"BLOCK": 256}])
def test_a_config_outside_todays_space_or_constraints_is_skipped(device, stale):
    cache(winner(stale, **here()), winner(config(1024), **here(rows=16)))
    assert (launched_block(device), resolve("swiglu", **SMALL).match) == (1024, "nearest_shape")


def test_a_config_that_triton_refuses_is_skipped_once(device):
    tried = []

    def launch(chosen):
        tried.append(chosen["BLOCK"])
        if chosen["BLOCK"] == 256:
            raise OutOfResources(147_456, 101_376, "shared memory")

    cache(winner(config(256), **here()), winner(config(1024), **here(rows=16)))
    tunable = dataclasses.replace(SWIGLU, launch=launch)
    with pytest.warns(UserWarning, match="skips"):
        runtime.launch(tunable, SMALL, device, None)
    runtime.launch(tunable, {**SMALL, "rows": 7}, device, None)
    assert tried == [256, 1024, 1024]


def test_a_first_launch_during_capture_never_asks_the_service(device, monkeypatch):
    cache(winner(config(256), **here()))
    monkeypatch.setattr(resolver, "is_capturing", lambda: True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("TILETUNE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert launched_block(device) == 256
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


OK = b"HTTP/1.0 200 OK\r\n\r\n"
GZIPPED = b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n"
SOUND = snapshots.encode(snapshots.Snapshot([SPECS["swiglu"]], [winner({"BLOCK": 9})]))
FAULTY = snapshots.encode(snapshots.Snapshot(faults=[Fault(problem(), {"BLOCK": [9]}, Status.WRONG, "")]))
NONSENSE = {
    "a list in a config": {"reply": OK + FAULTY},
    "silence": {},
    "nothing": {"reply": b""},
    "not http": {"reply": b"garbage"},
    "an error": {"reply": b"HTTP/1.0 500 x\r\n\r\n"},
    "other json": {"reply": OK + b"[]"},
    "deep json": {"reply": OK + b"[" * 10**5},
    "cut short": {"reply": OK + SOUND[:-30]},
    "cut gzip": {"reply": GZIPPED + gzip.compress(SOUND)[:-4]},
    "no end": {"reply": OK, "endless": b" " * 2**16},
    "another digit": {"reply": OK + SOUND.replace(b'"BLOCK":9', b'"BLOCK":8')},
    "a time of NaN": {"reply": OK + SOUND.replace(b'"time_us":2.0', b'"time_us":NaN')},
    "a list for a size": {"reply": OK + SOUND.replace(b"232448", b"[]")},
    "an impossible axis": {"reply": OK + resealed(SOUND.replace(b'"multiple_of":2', b'"multiple_of":0'))},
}


@pytest.mark.parametrize("kind", NONSENSE)
def test_a_broken_service_costs_one_warning_for_all_devices(kind):
    cache(winner(ALLOWED[0]))
    fault = dict(NONSENSE[kind])
    reply = [fault.pop("reply")] if fault else []
    with fake_service(*reply, **fault) as url, pytest.warns(UserWarning, match="cached and default") as warned:
        client = Client(url)
        answers = [client.best("swiglu", device=H200.name, **shape(rows=rows)) for rows in (128, 256)]
        assert client.best("swiglu", device="another", **shape()).match == "default"
    assert [(each.match, each.config) for each in answers] == [("exact", ALLOWED[0]), ("nearest_shape", ALLOWED[0])]
    assert len(warned) == 1


@pytest.mark.parametrize("reply", [{"endless": b" " * 999}, {}], ids=["endless", "a bomb"])
def test_an_answer_cannot_fill_the_memory(reply):
    start = OK if reply else GZIPPED + gzip.compress(bytes(10**7))
    with fake_service(start, **reply) as url, pytest.raises(Unavailable, match="over 100,000 bytes"):
        http_client.get(url, "/v1/snapshot", {}, 30, most_bytes=100_000)


def test_where_warnings_are_errors_the_program_goes_on(device, monkeypatch, caplog):
    with fake_service(b"garbage") as url, warnings.catch_warnings(action="error"):
        monkeypatch.setenv("TILETUNE_URL", url)
        assert launched_block(device) == 512
    assert "cached and default configs" in caplog.text


def test_a_failure_of_the_lookup_itself_gives_the_default_and_one_warning(device, monkeypatch):
    monkeypatch.setattr(disk_cache, "files_for", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError") as warned:
        assert [launched_block(device, rows) for rows in (8, 64)] == [512, 512]
    assert (len(warned), "ZeroDivisionError" in str(explain("swiglu", **SMALL))) == (1, True)


@pytest.mark.shipped
def test_a_user_with_no_home_gets_the_shipped_results(monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("TILETUNE_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", no_home)
    tuned = (shipped := snapshots.shipped().winners[0]).problem
    assert Client().best(tuned.kernel, device=tuned.device.name, **tuned.shape).config == shipped.config


@pytest.mark.parametrize("damage", [(b"}\n", b""), (b'"BLOCK":2', b'"BLOCK":3')], ids=["cut short", "another digit"])
def test_a_damaged_cache_file_is_ignored_with_a_warning(damage):
    cache(winner({"BLOCK": 2}, width=2))
    (path,) = cache_folder().rglob("*.json")
    path.write_bytes(path.read_bytes().replace(*damage))
    with pytest.warns(UserWarning, match="damaged cache"):
        assert Client().best("swiglu", device=H200.name, **shape(width=2)).match == "default"


def test_a_cache_file_needs_no_checksum():
    document = json.loads(SOUND)
    del document["checksum"]
    disk_cache.write(H200, "an older service", json.dumps(document).encode())
    assert Client().best("swiglu", device=H200.name, **shape()).config == {"BLOCK": 9}


def test_a_pinned_snapshot_is_the_only_source_and_must_be_readable(store, device, tmp_path, monkeypatch):
    pinned = tmp_path / "pinned.json"
    monkeypatch.setenv("TILETUNE_SNAPSHOT", str(pinned))
    with pytest.raises(BadInput, match="TILETUNE_SNAPSHOT"):
        launched_block(device)
    record_winner(store, config(256), **here())
    pinned.write_bytes(snapshots.encode(store.view().snapshot(here()["device"])))
    cache(winner(config(1024), **here()))
    assert launched_block(device) == 256

    document = json.loads(pinned.read_bytes())
    pinned.write_text(json.dumps(document, indent=2))
    refresh()
    assert launched_block(device) == 256
    document["winners"][0]["config"] = config(2048)
    pinned.write_text(json.dumps(document))
    refresh()
    with pytest.raises(BadInput, match="checksum does not match"):
        launched_block(device)
    pinned.write_text(json.dumps(document | {"checksum": None}))
    assert launched_block(device) == 2048


@pytest.mark.parametrize(
    "change",
    [
        (b'],"faults":[', b'],"pins":[],"faults":['),
        (b'],"faults":[', b'],"pins":[\n{"kernel":"swiglu"}],"faults":['),
        (b'\n{"kernel":', b'\n{"id":7,"kernel":'),
    ],
)
def test_a_later_release_may_add_fields_anywhere(change):
    disk_cache.write(H200, "a newer service", resealed(SOUND.replace(*change)))
    assert Client().best("swiglu", device=H200.name, **shape()).config == {"BLOCK": 9}


def test_a_newer_snapshots_fields_are_ignored_and_its_format_is_refused_by_name():
    fault = Fault(problem(), {"BLOCK": 3}, Status.WRONG, "check")
    original = snapshots.Snapshot([SPECS["swiglu"]], [winner({"BLOCK": 2})], H200, [fault])
    document = json.loads(snapshots.encode(original))
    (entry,), (kernel,) = document["winners"], document["kernels"]
    for part in (document, document["device"], entry, entry["build"], entry["device"], kernel, kernel["axes"][0]):
        part["novelty"] = 1
    assert snapshots.decode(json.dumps(document).encode()) == original
    with pytest.raises(BadInput, match="format 2 is unknown"):
        snapshots.decode(json.dumps({**document, "format": 2}).encode())


def test_asking_by_name_imports_no_heavy_library():
    program = (
        "import sys; from tiletune.client import Client;"
        "Client().best('swiglu', device='x', rows=1, width=2, dtype='fp16');"
        "heavy = {'torch', 'triton', 'sqlalchemy', 'fastapi', 'httpx', 'numpy', 'tenacity', 'tiletune.core.tasks'};"
        "print(heavy & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
