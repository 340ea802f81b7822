"""What a running program gets, and what it is spared."""

import contextlib
import dataclasses
import json
import socket
import subprocess
import sys
import threading

import pytest
import torch
from triton.runtime.errors import OutOfResources

from benchmarks.calls import recorded_launches
from tests.processes import service
from tests.records import H200, SPECS, crown, problem, shape, winner
from tiletune.client import Client, disk_cache, refresh, resolve, runtime
from tiletune.client.probe import probe
from tiletune.core import snapshot
from tiletune.core.errors import BadInput
from tiletune.core.folders import cache_folder
from tiletune.core.records import Fault, Status
from tiletune.kernels.swiglu import PrecisionConfig, swiglu, swiglu_torch
from tiletune.kernels.swiglu.tuning import SWIGLU

SMALL = {"rows": 8, "width": 64, "dtype": "float32"}


def config(block):
    return {**SWIGLU.default(SMALL), "BLOCK": block}


def here(**axes):
    return {"device": probe(), "build": SWIGLU.build, **SMALL, **axes}


def cache(*winners, origin="a database"):
    content = snapshot.encode(snapshot.Snapshot([SPECS["swiglu"]], winners))
    disk_cache.write(winners[0].problem.device, origin, content)
    return content


def launched_block(device, rows=8, **options):
    a, precision = torch.randn(rows, 64, device=device), PrecisionConfig(None)
    with recorded_launches() as launches:
        torch.testing.assert_close(swiglu(a, 1.0, precision, **options), swiglu_torch(a, 1.0, precision))
    return launches[-1][3]["BLOCK"]


@contextlib.contextmanager
def fake_service(reply):
    """Answers one request with `reply`, or never."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(reply)

        if reply is not None:
            threading.Thread(target=answer, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_a_bucket_keeps_its_served_config_until_a_refresh(store, device, monkeypatch):
    crown(store, config(256), **here())
    cache(winner(config(4096), **here()))
    with service() as http:
        monkeypatch.setenv("TILETUNE_URL", http.url)
        assert (launched_block(device), resolve("swiglu", **SMALL).match) == (256, "exact")
        crown(store, config(512), **here())
        assert launched_block(device, rows=7) == 256
        refresh()
        assert launched_block(device) == 512
    assert launched_block(device, config=config(2048)) == 2048
    refresh()
    with pytest.warns(UserWarning, match="cached and default configs"):
        assert launched_block(device) == 512


def test_with_nothing_tuned_the_default_is_launched(device):
    assert (launched_block(device), resolve("swiglu", **SMALL).match) == (1024, "default")


@pytest.mark.parametrize("stale", [config(3), config(128), config(256.0), {"BLOCK": 256}])
def test_a_config_outside_todays_space_or_constraints_is_skipped(device, stale):
    cache(winner(stale, **here()), winner(config(512), **here(rows=16)))
    assert (launched_block(device), resolve("swiglu", **SMALL).match) == (512, "nearest_shape")


def test_a_config_that_triton_refuses_is_skipped_once(device):
    tried = []

    def launch(chosen):
        tried.append(chosen["BLOCK"])
        if chosen["BLOCK"] == 256:
            raise OutOfResources(147_456, 101_376, "shared memory")

    cache(winner(config(256), **here()), winner(config(512), **here(rows=16)))
    tunable = dataclasses.replace(SWIGLU, launch=launch)
    with pytest.warns(UserWarning, match="skips"):
        runtime.launch(tunable, SMALL, device, None)
    runtime.launch(tunable, {**SMALL, "rows": 7}, device, None)
    assert tried == [256, 512, 512]


def test_a_first_launch_during_capture_never_asks_the_service(device, monkeypatch):
    cache(winner(config(256), **here()))
    monkeypatch.setattr(runtime, "_is_capturing", lambda: True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("TILETUNE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert launched_block(device) == 256
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "reply", [None, b"", b"garbage", b"HTTP/1.0 500 x\r\n\r\n", b"HTTP/1.0 200 OK\r\n\r\n[]"], ids=repr
)
def test_a_broken_service_costs_one_warning(reply):
    cache(winner({"BLOCK": 2}))
    with fake_service(reply) as url, pytest.warns(UserWarning, match="cached and default configs") as warned:
        client = Client(url)
        answers = [client.best("swiglu", device=H200.name, **shape(rows=rows)).match for rows in (128, 256)]
    assert (answers, len(warned)) == (["exact", "nearest_shape"], 1)


def test_a_damaged_cache_file_is_ignored_with_a_warning():
    cache(winner({"BLOCK": 2}))
    (path,) = cache_folder().rglob("*.json")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.warns(UserWarning, match="damaged cache"):
        assert Client().best("swiglu", device=H200.name, **shape()).match == "default"


def test_a_pinned_snapshot_is_the_only_source_and_must_be_readable(device, tmp_path, monkeypatch):
    pinned = tmp_path / "pinned.json"
    monkeypatch.setenv("TILETUNE_SNAPSHOT", str(pinned))
    with pytest.raises(BadInput, match="TILETUNE_SNAPSHOT"):
        launched_block(device)
    pinned.write_bytes(cache(winner(config(256), **here())))
    cache(winner(config(512), **here()))
    assert launched_block(device) == 256


def test_a_newer_snapshots_fields_are_ignored_and_its_format_is_refused_by_name():
    fault = Fault(problem(), {"BLOCK": 3}, Status.WRONG, "check")
    original = snapshot.Snapshot([SPECS["swiglu"]], [winner({"BLOCK": 2})], H200, [fault])
    document = json.loads(snapshot.encode(original))
    (entry,), (kernel,) = document["winners"], document["kernels"]
    for part in (document, document["device"], entry, entry["build"], entry["device"], kernel, kernel["axes"][0]):
        part["novelty"] = 1
    assert snapshot.decode(json.dumps(document).encode()) == original
    with pytest.raises(BadInput, match="format 2 is unknown"):
        snapshot.decode(json.dumps({**document, "format": 2}).encode())


def test_asking_by_name_imports_no_heavy_library():
    program = (
        "import sys; from tiletune.client import Client;"
        "Client().best('swiglu', device='x', rows=1, width=2, dtype='fp16');"
        "print({'torch', 'triton', 'sqlalchemy', 'fastapi', 'httpx', 'numpy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
