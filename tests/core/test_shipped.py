"""The results that come with the package."""

import dataclasses
import itertools
import math
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from benchmarks.calls import calls_for, recorded_launches
from tests.support.in_process import tiletune_json
from tests.support.records import DEFAULT, H100, RUN, SPECS, finals, record_winner, served
from tests.support.records import shape as swiglu_shape
from tiletune.client import Client, explain
from tiletune.client.device import probe
from tiletune.client.registry import find_kernel, load_kernels
from tiletune.core import ceilings, snapshots
from tiletune.core.devices import INTERPRETER
from tiletune.core.files import read_content
from tiletune.core.lookup.index import WinnerIndex
from tiletune.core.records import SHIPPED_HOST, Build
from tiletune.store.transfer import exports
from tiletune.tuner.checking.outputs import find_difference
from tiletune.tuner.shapes import suite_shapes

pytestmark = pytest.mark.shipped

WINNERS = snapshots.shipped().winners
SCRIPT = Path(__file__).parents[2] / "scripts" / "ship_results.py"


def test_they_are_small_come_from_gpu_trials_and_agree_with_each_other():
    content = snapshots.shipped_archive()
    assert snapshots.SHIPPED_PATH.stat().st_size + snapshots.SHIPPED_TRIALS_PATH.stat().st_size < 2_000_000
    assert (content.snapshot, snapshots.is_intact(snapshots.SHIPPED_PATH.read_bytes())) == (snapshots.shipped(), True)
    assert {(run.host, winner.shipped) for run in content.runs for winner in WINNERS} == {(SHIPPED_HOST, True)}
    for winner in WINNERS:
        (history,) = (each for each in content.histories if each.problem == winner.problem)
        finalists = (entry.trial for entry in history.trials if entry.finals == history.winning_finals)
        method = "between" if winner.timed_between else "graph"
        assert (winner.config, winner.time_us, method) in [(t.config, t.time_us, t.method) for t in finalists]


def test_they_can_be_launched_and_a_changed_kernel_or_untuned_suite_warns():
    assert all(find_kernel(each.problem.kernel).allows(each.config, each.problem.shape) for each in WINNERS)
    for tunable in (each for each in load_kernels().values() if each.module.startswith("tiletune.kernels.")):
        tuned = [each.problem for each in WINNERS if each.problem.kernel == tunable.name]
        if any(problem.build.source != tunable.build.source for problem in tuned):
            warnings.warn(f"{tunable.name} has another hash than its shipped results; run {SCRIPT.name}", stacklevel=1)
        wanted = (shape for suite in tunable.suites.keys() - {"tiny"} for shape in suite_shapes(tunable, suite))
        buckets = [tunable.spec.bucket(tunable.spec.shape(problem.shape)) for problem in tuned]
        if any(tunable.spec.bucket(shape) not in buckets for shape in wanted):
            warnings.warn(f"the suites of {tunable.name} are not all shipped; run {SCRIPT.name}", stacklevel=1)


def test_a_fresh_install_serves_them_with_no_service():
    for winner in WINNERS:
        tuned = winner.problem
        assert Client().best(tuned.kernel, device=tuned.device.name, **tuned.shape).config == winner.config


@pytest.mark.parametrize("card", ["NVIDIA H100 80GB HBM3", "NVIDIA H200"])
@pytest.mark.parametrize("name", ["attention", "blocksparse", "moe", "routing", "swiglu"])
def test_both_cards_have_their_own_winners_for_the_starter_suites(card, name):
    shapes = suite_shapes(find_kernel(name), "starter")
    assert {Client().best(name, device=card, **shape).match for shape in shapes} == {"exact"}


def shapes_around(winner):
    """Its own, and with each ranged size in turn from a quarter to four times its value."""
    tuned, spec = winner.problem, SPECS[winner.problem.kernel]
    for axis in (axis for axis in spec.axes if axis.ranged and axis.kind == "int"):
        for ratio in (0.25, 0.5, 0.8, 1, 2, 4):
            size = math.ceil(tuned.shape[axis.name] * ratio / axis.multiple_of) * axis.multiple_of
            yield spec.shape(tuned.shape | {axis.name: size})


@pytest.mark.parametrize("source", [None, "another revision"])
def test_they_are_lent_but_never_where_the_kernel_refuses_them(source):
    index, matches, refused = WinnerIndex(SPECS.values(), WINNERS), set(), []
    for winner in WINNERS:
        tunable = find_kernel(winner.problem.kernel)
        for shape, device in itertools.product(shapes_around(winner), (winner.problem.device, H100)):
            answer = next(index.candidates(tunable.name, shape, device, source=source))
            matches.add((tunable.name, answer.match))
            if answer.config is not None and not tunable.allows(answer.config, shape):
                refused.append((shape, answer))
    assert refused == []
    assert matches >= set(itertools.product(SPECS, ("nearest_shape", "similar_device")))


def test_best_lends_the_next_nearest_winner_where_the_nearest_is_refused(store):
    shape = SPECS["routing"].shape({"tokens": 256, "experts": 32, "topk": 4, "dtype": "bfloat16"})
    store.merge(snapshots.shipped_archive())
    device = WINNERS[0].problem.device
    for answer in (store.view().best("routing", shape, device), Client().best("routing", device=device.name, **shape)):
        assert (answer.match, find_kernel("routing").allows(answer.config, shape)) == ("nearest_shape", True)


def test_in_a_database_they_yield_to_its_own_results_and_spare_no_finals(either_database, store):
    tuned = WINNERS[0].problem
    store.register(tuned.device, [SPECS[tuned.kernel]])
    store.add_finals(dataclasses.replace(tuned, build=Build("3.0.0", "own")), RUN, finals({"BLOCK": 2}))
    assert store.merge(snapshots.shipped_archive()).winners == len(WINNERS)
    assert store.view().best(tuned.kernel, tuned.shape, tuned.device).config == {"BLOCK": 2}
    history = store.history(tuned)
    assert (bool(history.trials), history.finals, history.incumbent) == (True, [], WINNERS[0].config)

    store.add_finals(tuned, RUN, finals({"BLOCK": 3}))
    later = dataclasses.replace(WINNERS[0], config=DEFAULT, tuned_at=WINNERS[0].tuned_at.replace(year=3000))
    store.merge(snapshots.Archive(snapshots.Snapshot([SPECS[tuned.kernel]], [later])))
    assert ({"BLOCK": 3} in served(store), DEFAULT in served(store)) == (True, False)


def test_their_device_does_not_make_the_fleets_only_device_ambiguous(store):
    record_winner(store, {"BLOCK": 2}, device=INTERPRETER)
    assert tiletune_json("import", "--shipped")["winners"] == len(WINNERS)
    assert tiletune_json("jobs", "submit", "swiglu", "rows=1", "width=2", "dtype=fp32")["device"] == "interpreter"


def test_the_script_adds_a_device_keeps_the_others_and_names_no_machine(store, tmp_path):
    record_winner(store, {"BLOCK": 2}, device=(new := dataclasses.replace(H100, name="A new card")))
    record_winner(store, {"BLOCK": 3}, device=INTERPRETER)
    subprocess.run(
        [sys.executable, SCRIPT, "--no-tuning", "--db", store.database.url, "--output", tmp_path], check=True
    )
    text = read_content(tmp_path / snapshots.SHIPPED_TRIALS_PATH.name)
    written = snapshots.decode_archive(text).snapshot
    assert [(w.problem.device, w.shipped) for w in written.winners if w not in WINNERS] == [(new, True)]
    assert (len(written.winners), RUN.card.encode() in text) == (len(WINNERS) + 1, False)


def test_the_script_replaces_only_the_kernels_that_were_tuned_again(store, tmp_path):
    record_winner(store, {"BLOCK": 2}, device=(device := WINNERS[0].problem.device))
    command = [sys.executable, SCRIPT, "--no-tuning", "--db", store.database.url, "--output", tmp_path]
    subprocess.run(command, check=True)
    written = snapshots.decode((tmp_path / snapshots.SHIPPED_PATH.name).read_bytes()).winners
    kept = [each for each in WINNERS if (each.problem.kernel, each.problem.device) != ("swiglu", device)]
    assert ([each for each in written if each.config != {"BLOCK": 2}], len(written)) == (kept, len(kept) + 1)


def test_the_script_keeps_the_other_buckets_of_a_build(store):
    old = next(
        each
        for each in WINNERS
        if each.problem.kernel == "swiglu" and swiglu_shape().items() >= each.problem.shape.items()
    )
    tuned = old.problem
    record_winner(store, {"BLOCK": 2}, device=tuned.device, build=tuned.build, rows=100)
    with store.database.reading() as session:
        new = exports.archive(session, exports.Selection(), with_trials=True)
        written = runpy.run_path(str(SCRIPT))["combine"](snapshots.shipped_archive(), new, [*SPECS.values()])
    winners = written.snapshot.winners
    assert ([each for each in WINNERS if each not in winners], len(winners)) == ([old], len(WINNERS))


@pytest.mark.parametrize(
    ("name", "axes"), [(ceilings.COPY, {"size": 3001}), (ceilings.MATMUL, {"size": 96, "dtype": "bf16"})]
)
def test_the_yardsticks_pass_their_own_checks(device, name, axes):
    shape = (tunable := find_kernel(name)).spec.shape(axes)
    inputs = tunable.make_inputs(shape, device)
    for config in tunable.configs(shape):
        assert (
            find_difference(tunable.launch(config, *inputs), tunable.reference(*inputs), tunable.tolerance(shape))
            is None
        )


@pytest.mark.gpu
def test_a_fresh_install_launches_them_inside_a_graph_capture(device):
    own = [
        each
        for each in WINNERS
        if probe().is_same_model(each.problem.device) and each.problem.kernel not in ceilings.SHAPES
    ]
    if not own:
        pytest.skip("no results are shipped for this GPU")
    for winner in own:
        tunable = find_kernel(winner.problem.kernel)
        inputs = tunable.make_inputs(shape := tunable.spec.shape(winner.problem.shape), device)
        (call, _, reference), graph = calls_for(tunable.name, shape, inputs), torch.cuda.CUDAGraph()
        with recorded_launches() as captured, torch.cuda.graph(graph):
            result = call(*inputs)
        graph.replay()
        assert find_difference(result, reference(*inputs), tunable.tolerance(shape)) is None
        with recorded_launches() as expected:
            call(*inputs, config=winner.config)
        assert (captured, explain(tunable.name, **shape).source) == (expected, "shipped results")
