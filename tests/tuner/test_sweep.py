"""The tuner, with real processes and a real database, on the GPU if there is one."""

import contextlib
import dataclasses
import subprocess
import sys

import pytest

from tests.conftest import HAS_GPU
from tests.support import toy_kernels as toys
from tests.support.processes import eventually
from tests.support.tuning import tune
from tiletune.client import Tolerance
from tiletune.core import tasks
from tiletune.core.errors import BadInput, CodeChanged, TiletuneError
from tiletune.core.records import Status
from tiletune.core.tasks import SearchOptions
from tiletune.tuner.compile.pool import CompilePool
from tiletune.tuner.measure.gpu_lock import card_lock
from tiletune.tuner.processes.child import ChildProcess
from tiletune.tuner.processes.fork_server import start_fork_server
from tiletune.tuner.tuner import Tuner

SHAPE = {"n": 2**22 if HAS_GPU else 1024}
MODULES = [toys.__name__, "tests.support.counted_clock"]
WINNER = {"BLOCK": toys.FAST}


@pytest.fixture(scope="module")
def pool():
    start_fork_server()
    with contextlib.closing(CompilePool(MODULES, 120, size=4)) as compilers:
        yield compilers


@pytest.fixture
def tuner(store, pool):
    with contextlib.closing(Tuner(store, pool, MODULES, 0, seconds=6)) as opened:
        yield opened


def searched(store):
    return [each.trial for each in store.list_trials(0, 1000) if not each.in_finals]


@pytest.mark.skipif(HAS_GPU, reason="a GPU that is found starts them too")
@pytest.mark.parametrize("has_driver", [True, False])
def test_a_gpus_driver_starts_the_compilers_before_the_gpu_is_found(store, pool, tmp_path, monkeypatch, has_driver):
    started = []
    monkeypatch.setattr(pool, "warm_up", lambda: started.append(True))
    # A fork waits for torch's import, which the compilers must not.
    start = ChildProcess.start
    monkeypatch.setattr(ChildProcess, "start", lambda child: (started.append(False), start(child)))
    monkeypatch.setattr("tiletune.tuner.tuner.interpreting", lambda: False)
    monkeypatch.setattr("tiletune.tuner.tuner._DRIVER_FILES", [tmp_path if has_driver else tmp_path / "absent"])
    with contextlib.closing(Tuner(store, pool, MODULES, 0, seconds=6)) as tuner:
        assert (tuner.machine.gpus, started[0], any(started)) == (0, has_driver, has_driver)


def test_the_gpu_opens_early_only_on_request_and_beside_no_tuner(store, pool, tuner, tmp_path, monkeypatch):
    calls, machine = [], tuner.machine._replace(gpus=1)
    monkeypatch.setattr(pool, "warm_up", lambda: None)
    monkeypatch.setattr(ChildProcess, "call", lambda _, method, seconds: (calls.append(method), machine)[1])
    monkeypatch.setattr("tiletune.tuner.measure.gpu_lock.LOCK_FOLDER", tmp_path)

    def opens(**options):
        calls.clear()
        return Tuner(store, pool, MODULES, 0, seconds=6, **options).machine == machine and "open_gpu" in calls

    assert (opens(), opens(opens_gpu=True)) == (False, True)
    with card_lock(machine.run.card, lambda: None):
        assert not opens(opens_gpu=True)


def test_each_fault_costs_one_trial_and_the_right_config_wins(tuner, store):
    outcome = tune(tuner, toys.FAULTY, SHAPE, SearchOptions("exhaustive"))

    trials = {trial.config.get("FAULT"): trial for trial in searched(store)}
    assert {fault: trial.status for fault, trial in trials.items()} == {
        None: "ok",
        "wrong": "wrong",
        "partial": "wrong",
        "scribble": "wrong",
        "illegal": "crash",
        "abort": "crash",
        "overrun": "timeout",
        "greedy": "too_large" if HAS_GPU else "crash",
        "refused": "compile_error",
        "compiler_abort": "crash",
    }
    assert f"holds nan at element {SHAPE['n'] - 1}" in trials["partial"].reason
    assert "wrote to input 0" in trials["scribble"].reason
    assert ("illegal" if HAS_GPU else "signal 11") in trials["illegal"].reason
    assert "signal 6" in trials["abort"].reason
    assert outcome.statuses["ok"] == 2
    assert outcome.winner.config == WINNER
    assert outcome.winner.time_us < outcome.winner.default_time_us


def test_trials_say_how_they_were_timed(tuner, store):
    tune(tuner, toys.DOUBLE, SHAPE)
    stored, methods = store.list_trials(0, 100), ["graph", "between"] if HAS_GPU else ["interpreter"]
    facts = {(each.trial.method, each.trial.cache, each.trial.bytes, each.trial.flops) for each in stored}
    assert facts == {(method, "cold", 8 * SHAPE["n"], SHAPE["n"]) for method in methods}
    assert {toys.SLOW, toys.FAST} <= {each.trial.config["BLOCK"] for each in stored if each.in_finals}


def test_a_config_that_fails_on_an_awkward_shape_of_the_bucket_never_wins(tuner, store):
    assert tune(tuner, toys.RAGGED, SHAPE).winner.config == {"BLOCK": 128}
    (failure,) = [trial for trial in searched(store) if trial.status is Status.WRONG]
    assert failure.reason.startswith(f"on n={SHAPE['n'] - 1}: ")
    assert tune(tuner, toys.RAGGED, SHAPE, SearchOptions(fresh=True)).winner.config == {"BLOCK": 128}


def test_making_room_for_a_program_keeps_the_measuring_process_only_for_a_while(tuner, monkeypatch):
    tune(tuner, toys.DOUBLE, SHAPE, SearchOptions(budget=1))
    pid = tuner._measurer.pid
    tuner.make_room()
    assert tune(tuner, toys.DOUBLE, SHAPE).winner.config == WINNER and tuner._measurer.pid == pid
    monkeypatch.setattr("tiletune.tuner.tuner.LINGER_SECONDS", 0.01)
    tuner.make_room()
    eventually(lambda: tuner._measurer.pid is None)


def test_a_kernel_that_updates_its_input(tuner):
    outcome = tune(tuner, toys.IN_PLACE, SHAPE)
    assert (outcome.statuses, outcome.winner.config) == ({"ok": 3}, WINNER)


def test_an_update_that_is_skipped_is_found_within_any_tolerance(tuner):
    assert tune(tuner, toys.SKIPPING, SHAPE).statuses == {"ok": 1, "wrong": 1}


def test_an_update_to_a_nested_input_is_checked_too(tuner, store):
    assert tune(tuner, toys.RESIDUAL, SHAPE).winner.config == {"BLOCK": 64}
    assert [trial.reason[:13] for trial in searched(store) if trial.reason] == ["input 0 holds"]


@pytest.mark.parametrize("fault", ["wrong", "abort"])
def test_a_config_that_failed_on_one_shape_stays_out_of_its_bucket_until_it_passes(store, pool, monkeypatch, fault):
    sibling = {"n": SHAPE["n"] - 424}

    def winners(fault, *runs):
        monkeypatch.setenv("TILETUNE_TESTS_FAULT", fault)
        with contextlib.closing(Tuner(store, pool, MODULES, 0, seconds=30)) as tuner:
            return [
                tune(tuner, toys.PICKY, shape, SearchOptions(fresh=fresh)).winner.config["BLOCK"]
                for shape, fresh in runs
            ]

    assert winners(fault, (SHAPE, False), (sibling, False), (SHAPE, False), (SHAPE, True)) == [toys.FAST, 64, 64, 64]
    assert winners("none", (sibling, True), (sibling, False), (SHAPE, False)) == [toys.FAST] * 3


def test_results_of_other_code_than_the_builds_are_never_recorded(tuner, store):
    with pytest.raises(CodeChanged, match="start it again"):
        tune(tuner, dataclasses.replace(toys.DOUBLE, launch=toys.launch_slowly), SHAPE)
    assert not store.list_trials(0, 1)


@pytest.mark.parametrize("field", ["constraint", "default", "bytes", "tolerance"])
def test_a_mistake_in_a_declaration_gets_one_message(tuner, field):
    with pytest.raises(BadInput, match=r"declaration of kernel 'double' failed with KeyError: 'typo' \(.*test_sweep"):
        tune(tuner, dataclasses.replace(toys.DOUBLE, **{field: lambda *given: given[-1]["typo"]}), SHAPE)


@pytest.mark.parametrize(
    "space", [{"BLOCK": [16]}, [{"BLOCK": 16}], [{"BLOCK": [(16, 16)]}], [{"BLOCK": [float("nan")]}]]
)
def test_a_space_must_hold_json_scalars(space):
    with pytest.raises(BadInput, match="of kernel 'double'"):
        dataclasses.replace(toys.DOUBLE, space=space)


def test_a_search_that_hints_cut_short_is_not_extended_by_a_rerun(tuner, monkeypatch):
    monkeypatch.setattr(tasks, "HINTED_BUDGET", 2)
    sibling = {"n": SHAPE["n"] - 16}
    assert [tune(tuner, toys.DOUBLE, shape).statuses["ok"] for shape in (SHAPE, sibling)] == [3, 2]
    assert tune(tuner, toys.DOUBLE, sibling).measured == 0


def test_when_every_config_fails_there_is_no_winner(tuner, store):
    with pytest.raises(TiletuneError, match=r"every config tried .* failed \(3 x wrong: result holds"):
        tune(tuner, toys.HOPELESS, SHAPE)
    assert not store.view().winners


def test_a_rerun_measures_nothing_and_a_larger_budget_only_the_rest(tuner, store):
    first = tune(tuner, toys.DOUBLE, SHAPE, SearchOptions(budget=2))
    again = tune(tuner, toys.DOUBLE, SHAPE, SearchOptions(budget=2))
    assert (len(searched(store)), again.measured, again.winner) == (2, 0, first.winner)
    tune(tuner, toys.DOUBLE, SHAPE, SearchOptions(budget=3))
    assert sorted(trial.config["BLOCK"] for trial in searched(store)) == [toys.SLOW, 64, toys.FAST]
    tune(tuner, toys.DOUBLE, SHAPE, SearchOptions(fresh=True))
    assert len(searched(store)) == 6


def test_an_added_config_alone_is_measured_and_a_removed_one_is_never_launched(tuner, store):
    smaller = dataclasses.replace(toys.DOUBLE, space=[{"BLOCK": [toys.SLOW, 64]}])
    tune(tuner, smaller, SHAPE)
    assert tune(tuner, toys.DOUBLE, SHAPE).winner.config == WINNER
    assert [trial.config for trial in searched(store)][2:] == [WINNER]

    last = store.list_trials(0, 100)[-1].number
    assert tune(tuner, smaller, SHAPE).winner.config == {"BLOCK": 64}
    assert WINNER not in [each.trial.config for each in store.list_trials(last, 100)]


def test_a_new_tolerance_calls_for_new_finals_only(tuner, store):
    tune(tuner, toys.DOUBLE, SHAPE)
    changed = dataclasses.replace(toys.DOUBLE, tolerance=lambda shape: Tolerance(1e-9, 0))
    assert tune(tuner, changed, SHAPE).measured > 0
    assert len(searched(store)) == 3


def test_a_bucket_serves_the_shape_tuned_last_without_measuring_again(tuner, store):
    sibling = {"n": SHAPE["n"] - 16}
    for shape in (SHAPE, sibling):
        tune(tuner, toys.DOUBLE, shape)
    assert [winner.problem.shape for winner in store.view().winners] == [sibling]
    assert tune(tuner, toys.DOUBLE, SHAPE).measured == 0
    assert [winner.problem.shape for winner in store.view().winners] == [SHAPE]


def test_the_search_starts_from_a_neighbours_winner(tuner):
    wide = dataclasses.replace(
        toys.DOUBLE, space=[{"BLOCK": [toys.SLOW], "num_warps": [1, 2, 4, 8]}, {"BLOCK": [toys.FAST]}]
    )
    tune(tuner, wide, SHAPE)
    for seed in range(3):
        shape = {"n": SHAPE["n"] * 2 - seed}
        tune(tuner, wide, shape, SearchOptions(budget=2, seed=seed))
        tried = [each.trial.config for each in tuner.results.list_trials(0, 100) if each.problem.shape == shape]
        assert {"BLOCK": toys.FAST} in tried[:2]


def test_a_time_budget_ends_the_search_with_a_winner(tuner):
    outcome = tune(
        tuner, dataclasses.replace(toys.DOUBLE, space=toys.LEISURELY.space), SHAPE, SearchOptions(seconds=0.01)
    )
    assert 1 <= outcome.statuses["ok"] < 13


def test_a_shape_too_big_for_the_device_is_refused_before_any_work(tuner, store):
    with pytest.raises(BadInput, match="too big for"):
        tune(tuner, toys.DOUBLE, {"n": 2**40})
    assert not store.list_trials(0, 1)


@pytest.mark.gpu
def test_a_launcher_that_cannot_be_captured_is_timed_with_events(tuner, store):
    assert tune(tuner, toys.READS_BACK, SHAPE).statuses == {"ok": 3}
    assert {each.trial.method for each in store.list_trials(0, 100)} == {"events"}


@pytest.mark.gpu
def test_a_config_that_does_not_fit_is_rejected_without_a_launch(tuner, store):
    from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE

    tiles = {"TILE_M": [128], "TILE_N": [256], "TILE_K": [64]}
    huge = {**tiles, "TMA": [False], "HALVE": [False], "schedule": ["single"], "num_warps": [8], "num_stages": [6]}
    axes = {"mode": "sdd", "block": 128, "m": 512, "n": 512, "k": 1024, "density": 0.5, "dtype": "bfloat16"}
    outcome = tune(tuner, dataclasses.replace(BLOCKSPARSE, space=[huge]), BLOCKSPARSE.spec.shape(axes))
    assert outcome.statuses == {"ok": 1, "too_large": 1}
    assert [trial.method for trial in searched(store) if trial.status is Status.TOO_LARGE] == [None]


@pytest.mark.gpu
def test_a_shared_card_is_flagged(tuner):
    holder = "import sys, torch; torch.zeros(1, device='cuda'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "shared with another process" in tune(tuner, toys.DOUBLE, SHAPE).winner.disturbed
    assert tune(tuner, toys.DOUBLE, SHAPE).winner.disturbed is None
