"""A running program beside a real service: sources, threads, forks, several GPUs, refreshing and explaining."""

import dataclasses
import json
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.in_process import service, tiletune, tiletune_json
from tests.support.processes import eventually, python
from tests.support.programs import SMALL, cache, config, fake_service, here, launched_block, resealed
from tests.support.records import (
    ALLOWED,
    BUILD,
    H100,
    H200,
    RUN,
    SPECS,
    problem,
    record_winner,
    shape,
    winner,
)
from tiletune.backends.sharing import share_winners, update_cache
from tiletune.client import Client, explain, refresh, resolve, resolver, runtime
from tiletune.client.winners import disk_cache, miss_reporter, sources
from tiletune.client.winners.device_winners import DeviceWinners, WinnerLoader
from tiletune.core import codec, snapshots
from tiletune.core.devices import Device
from tiletune.core.errors import BadInput
from tiletune.core.folders import cache_folder
from tiletune.core.lookup.index import WinnerIndex
from tiletune.core.records import Build, Fault, Status, Trial
from tiletune.core.snapshots import LazySnapshot
from tiletune.kernels.swiglu.tuning import SWIGLU

NVL = dataclasses.replace(H200, name="NVIDIA H200 NVL")
SMALL_CARD = Device("A small card", "sm_90", 40, 101_376, 2**25)


@pytest.fixture
def http(store, monkeypatch):
    with service() as running:
        monkeypatch.setenv("TILETUNE_URL", running.url)
        yield running
    refresh(every=0)


@pytest.fixture
def no_gpu(monkeypatch):
    """A child that is forked after CUDA has started cannot use it."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def on_gpus(monkeypatch, *devices):
    """Returns a function that gives the block which a launch on one of these devices gets."""
    monkeypatch.setattr(runtime, "probe", lambda index=0: devices[index])
    tunable = dataclasses.replace(SWIGLU, launch=lambda chosen: chosen["BLOCK"])
    monkeypatch.setattr(type(tunable), "build", BUILD)
    return lambda index, **axes: runtime.launch(tunable, SMALL | axes, torch.device("cuda", index), None)


def test_each_gpu_model_of_a_process_gets_its_own_winner_or_one_that_fits(store, http, monkeypatch):
    other_arch = Device("NVIDIA A100", "sm_80", 108, 166_912, 2**25)
    record_winner(store, config(256), shared_memory=147_456, **SMALL)
    record_winner(store, config(1024), device=other_arch, **SMALL)
    block_on = on_gpus(monkeypatch, H200, other_arch, NVL, SMALL_CARD)
    assert [block_on(index) for index in (0, 1, 2, 3, 0)] == [256, 1024, 256, 512, 256]

    monkeypatch.setattr(runtime, "probe", lambda: SMALL_CARD)
    (skipped,) = explain("swiglu", **SMALL).skipped
    assert (skipped.answer.match, skipped.source) == ("similar_device", "service")
    assert skipped.reason == "it needs 147,456 bytes of shared memory, and the device has 101,376"


def test_with_no_service_a_similar_gpu_of_the_machine_borrows_from_the_cache(monkeypatch):
    content = snapshots.Snapshot([SPECS["swiglu"]], [winner(config(256), **SMALL)], H200, store="local")
    disk_cache.write(H200, "a database", snapshots.encode(content))
    block_on = on_gpus(monkeypatch, NVL, Device("NVIDIA A100", "sm_80", 108, 166_912, 2**25))
    assert [block_on(0), block_on(1)] == [256, 512]


def test_an_older_cache_file_of_the_same_database_is_not_believed(store, monkeypatch):
    record_winner(store, config(256), **SMALL)
    share_winners(store, NVL)
    os.utime(next(cache_folder().rglob("*.json")), (0, 0))
    store.set_withdrawn(RUN.id, True)
    share_winners(store, H200)
    assert on_gpus(monkeypatch, NVL)(0) == 512


@pytest.mark.parametrize("found_with", [BUILD, Build("3.9.0", "bbbb")], ids=["its own build", "the asking build"])
def test_a_copy_of_a_winner_that_was_found_wrong_is_lent_to_nobody(store, found_with):
    def answers():
        asked = [(H200, 256), (H200, 128), (H100, 128)]
        build = {"triton": "3.9.0", "source": "bbbb"}
        return [Client().best("swiglu", device=d.name, **build, **shape(rows=rows)).match for d, rows in asked]

    content = snapshots.encode(snapshots.Snapshot([SPECS["swiglu"]], [winner(ALLOWED[0])], H200, store="another"))
    disk_cache.write(H200, "another database", content)
    disk_cache.write(H100, "another database", resealed(content.replace(b'"another"', b'"a third"')))
    for each in (H200, H100):
        store.register(each, [SPECS["swiglu"]])
        share_winners(store, each)
    assert answers() == ["nearest_shape", "other_build", "similar_device"]
    store.add_trials(problem(build=found_with), RUN, [Trial(ALLOWED[0], Status.WRONG, reason="differs")])
    update_cache(store)
    assert answers() == ["default"] * 3


def test_sources_rank_by_tier_then_service_cache_and_package(store, http, monkeypatch):
    everywhere, cached_too, only_shipped = ({"width": width} for width in (2, 128, 4096))
    packaged = [
        dataclasses.replace(winner({"BLOCK": 3}, **at), shipped=True) for at in (everywhere, cached_too, only_shipped)
    ]
    content = snapshots.encode(snapshots.Snapshot([SPECS["swiglu"]], packaged))
    monkeypatch.setattr(sources, "shipped", lambda: sources.Source(sources.SHIPPED, [LazySnapshot(content)]))
    record_winner(store, {"BLOCK": 11}, **everywhere)
    record_winner(store, {"BLOCK": 11}, build=Build("3.5.0", "aaaa"), **only_shipped)
    cache(winner({"BLOCK": 2}, **everywhere), winner({"BLOCK": 2}, **cached_too))
    answers = [
        Client().best("swiglu", device=H200.name, **shape(**at)) for at in (everywhere, cached_too, only_shipped)
    ]
    assert [(each.match, each.config["BLOCK"]) for each in answers] == [("exact", 11), ("exact", 2), ("exact", 3)]

    store.add_trials(problem(**only_shipped), RUN, [Trial({"BLOCK": 3}, Status.WRONG, reason="differs")])
    assert Client().best("swiglu", device=H200.name, **shape(**only_shipped)).config == {"BLOCK": 11}


@pytest.mark.shipped
def test_explain_names_the_source_the_tier_and_why_each_better_candidate_was_skipped(store, http, device, caplog):
    record_winner(store, {"BLOCK": "removed"}, **here())
    record_winner(store, config(128), **here(build=dataclasses.replace(SWIGLU.build, triton="3.0.0")))
    record_winner(store, config(2048), **here(rows=16))
    store.add_trials(problem(**here()), RUN, [Trial(config(2048), Status.WRONG, reason="differs")])
    cache(winner(config(1024), **here(rows=32)))
    found = explain("swiglu", **SMALL)
    assert (found.answer.match, found.answer.config, found.source) == ("nearest_shape", config(1024), "disk cache")
    assert [(each.answer.match, each.source, each.reason[:17]) for each in found.skipped] == [
        ("exact", "service", "it is not in the "),
        ("other_build", "service", "it fails the kern"),
        ("nearest_shape", "service", "its trial on dtyp"),
    ]
    assert list(found.sources.items())[:2] == [
        ("service", "3 winners of this kernel"),
        ("disk cache", "1 winner of this kernel"),
    ]
    assert tiletune_json("explain", "swiglu", "rows=8", "width=64", "dtype=fp32") == dataclasses.asdict(found)
    assert store.queue.jobs(None, 1) == []
    with caplog.at_level(logging.DEBUG, "tiletune.client"):
        assert launched_block(device) == 1024
    assert str(found) in caplog.text


def test_threads_share_one_request_and_never_each_others_config(store, http, monkeypatch):
    record_winner(store, config(256), **SMALL)
    record_winner(store, config(1024), **SMALL | {"width": 4096})
    block_on, asked, real, start = on_gpus(monkeypatch, H200), [], sources.served, threading.Barrier(8)
    monkeypatch.setattr(sources, "served", lambda url, device, _: asked.append(url) or real(url, device, 30))

    def launches(width):
        start.wait()
        return {block_on(0, width=width, rows=5 + turn % 4) for turn in range(500)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(launches, [64, 4096] * 4)) == [{256}, {1024}] * 4
    assert asked == [http.url]


def test_a_resolved_config_is_the_callers_to_change():
    resolve("swiglu", **SMALL).config.clear()
    assert resolve("swiglu", **SMALL).config == SWIGLU.default(SMALL)
    assert resolve("swiglu", **SMALL | {"rows": torch.tensor(8).numpy()}).config == SWIGLU.default(SMALL)
    with pytest.raises(BadInput, match="axis 'rows'"):
        resolve("swiglu", **SMALL | {"rows": [8]})


def test_a_bucket_settled_during_a_capture_keeps_its_config_and_later_ones_get_the_services(store, http, monkeypatch):
    record_winner(store, config(256), **SMALL)
    record_winner(store, config(1024), **SMALL | {"rows": 1024})
    block_on = on_gpus(monkeypatch, H200)
    with monkeypatch.context() as capture:
        capture.setattr(resolver, "is_capturing", lambda: True)
        assert block_on(0) == 512
    assert [block_on(0, rows=1024), block_on(0, rows=7)] == [1024, 512]


def test_periodic_refresh_needs_no_launch_to_wait_and_outlasts_the_service(store, http, monkeypatch):
    record_winner(store, config(256), **SMALL)
    block_on, real = on_gpus(monkeypatch, H200), sources.served
    refresh(every=0.1)
    assert block_on(0) == 256
    askers = []
    monkeypatch.setattr(sources, "served", lambda *args: askers.append(threading.current_thread()) or real(*args))

    def after_two_more_reloads():
        seen = len(askers)
        eventually(lambda: len(askers) > seen + 2, 30)
        return resolver.current_resolver

    assert after_two_more_reloads() is after_two_more_reloads()
    record_winner(store, config(1024), **SMALL)
    eventually(lambda: block_on(0) == 1024, 30)
    http.stop()
    after_two_more_reloads()
    assert (block_on(0, rows=7), threading.main_thread() in askers) == (1024, False)
    with pytest.raises(BadInput, match="every"):
        refresh(every=-1)


def test_a_child_forked_during_a_load_loads_refreshes_and_reports_for_itself(no_gpu, store, http):
    record_winner(store, config(256), **here())
    python("""
import os, threading
from tests.support.processes import eventually, python
from tests.support.programs import SMALL, config, here
from tests.support.records import BUILT_IN, record_winner
from tiletune.client import refresh, resolve
from tiletune.client.winners import sources
from tiletune.store import Store
real, loading, forked = sources.served, threading.Event(), threading.Event()
def held_up(url, device, seconds):
    loading.set()
    forked.wait()
    return real(url, device, 30)
sources.served = held_up
refresh(every=0.1)
threading.Thread(target=lambda: resolve("swiglu", **SMALL)).start()
loading.wait()
child = os.fork()
forked.set()
if not child:
    record_winner(Store(), config(1024), **here(rows=16))
    eventually(lambda: resolve("swiglu", **SMALL | {"rows": 16}).config == config(1024), 60)
    record_winner(Store(), config(2048), **here(rows=16))
    eventually(lambda: resolve("swiglu", **SMALL | {"rows": 16}).config == config(2048), 60)
    resolve("swiglu", **SMALL | {"width": 9000})
    eventually(lambda: any(job.shapes[0]["width"] == 9000 for job in Store().queue.jobs(None, 9)), 60)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
""")


def test_a_child_forked_while_a_kernel_is_hashed_does_not_hang(no_gpu):
    python("""
import os, signal, threading
from tests.support.programs import SMALL
from tiletune.client import resolve, tunable
real, hashing, forked = tunable.hashed_code, threading.Event(), threading.Event()
def held_up(function, **options):
    hashing.set()
    forked.wait()
    return real(function, **options)
tunable.hashed_code = held_up
threading.Thread(target=lambda: resolve("swiglu", **SMALL)).start()
hashing.wait()
child = os.fork()
forked.set()
if not child:
    signal.alarm(60)
    resolve("swiglu", **SMALL)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
""")


def test_a_service_that_failed_the_load_is_not_waited_for_again_at_exit(monkeypatch):
    joined = []
    with fake_service(b"garbage") as url, pytest.warns(UserWarning, match="cached and default"):
        Client(url).best("swiglu", device=H200.name, **shape())
        monkeypatch.setattr(threading.Thread, "join", lambda *args: joined.append(args))
        miss_reporter._reporter(url).flush()
    assert joined == []


def test_eight_ranks_share_a_cache_folder(store, http):
    for width in range(2, 100, 2):
        record_winner(store, {"BLOCK": width}, width=width)
    program = f"""
import sys
from tiletune.client import Client
from tiletune.client.winners import device_winners
device_winners.LONGEST_WAIT_SECONDS = 60
for turn in range(20):
    client = Client(None if turn % 2 else {http.url!r})
    assert client.best("swiglu", device={H200.name!r}, **{shape(width=8)}).config == {{"BLOCK": 8}}
"""
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"TILETUNE_URL": ""}}
    ranks = [subprocess.Popen([sys.executable, "-c", program], **options) for _ in range(8)]
    assert [(rank.communicate()[1], rank.returncode) for rank in ranks] == [(b"", 0)] * 8
    (left,) = (path for path in cache_folder().rglob("*") if path.is_file())
    assert len(snapshots.decode(left.read_bytes()).winners) == 49


def test_an_unchanged_snapshot_is_not_sent_again(store, http, monkeypatch):
    record_winner(store, {"BLOCK": 2})
    sizes, real = [], sources.http._read
    monkeypatch.setattr(sources.http, "_read", lambda *args: sizes.append(len(body := real(*args))) or body)
    origins = [WinnerLoader(http.url).load(H200).sources[0].snapshots[0].count("swiglu") for _ in range(2)]
    assert (origins, sizes[0] > 0, sizes[1]) == ([1, 1], True, 0)


PLACES = st.fixed_dictionaries(
    {
        "rows": st.sampled_from([1, 3, 4, 16, 100]),
        "width": st.sampled_from([2, 6, 64, 66, 640]),
        "dtype": st.sampled_from(["float16", "bfloat16"]),
        "device": st.sampled_from([H200, H100]),
        "build": st.sampled_from([BUILD, Build("3.9.0", "aaaa"), Build("3.9.0", "bbbb")]),
    }
)


@settings(max_examples=60)
@given(st.lists(PLACES, max_size=30), st.lists(PLACES, max_size=4), PLACES)
def test_decoding_only_what_a_lookup_reaches_ranks_as_the_whole_index_does(tuned, faulted, asked):
    spec, by_slot = SPECS["swiglu"], {}
    for number, place in enumerate(tuned):
        made = dataclasses.replace(winner(ALLOWED[number % 3], **place), shipped=number % 4 == 0)
        by_slot[place["device"], place["build"], *spec.bucket(made.problem.shape).values()] = made
    faults = [Fault(problem(**place), ALLOWED[1], Status.WRONG, "") for place in [*faulted, asked]]
    faults.sort(key=codec.dumps)  # As in the file, since an objection names the first fault that applies.
    content = snapshots.encode(snapshots.Snapshot([spec], list(by_slot.values()), None, faults))
    # In the file's order: of several faults that bar a config, the first is named.
    whole, wanted = WinnerIndex([spec], by_slot.values(), snapshots.decode(content).faults), problem(**asked)
    for variant in (content, json.dumps(json.loads(content), indent=1).encode()):
        known = DeviceWinners([sources.Source("file", [snapshot := LazySnapshot(variant)])])
        assert snapshot.is_intact == (variant is content)
        build = known.build(spec, wanted.device, None, None)
        assert build == whole.build("swiglu", wanted.device)
        expected = whole.ranking("swiglu", wanted.shape, wanted.device)
        assert list(known.ranking(spec, wanted.shape, wanted.device, build)) == list(expected)


def test_explain_refuses_bad_input():
    done = tiletune("explain", "swiglu", "kernel=x")
    assert (done.returncode, done.stderr) == (2, "error: 'kernel' is not an axis; --help lists the options\n")
