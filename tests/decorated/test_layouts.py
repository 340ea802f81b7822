"""An output may be laid out by the config, but only where the program is seen to reduce it."""

import functools
import pickle

import pytest
import torch

from tests.conftest import HAS_GPU
from tests.decorated import partial_sums as sums
from tests.decorated import toys
from tests.tuning import tune
from tiletune.client import autotune
from tiletune.core.errors import TiletuneError

N = 2**22 if HAS_GPU else 1024

pytestmark = pytest.mark.filterwarnings("ignore:tiletune has no winner")


def summing(*more, **options):
    return autotune([sums.BLOCKS, *more], ["n"], **options)(sums.block_sums)


@pytest.mark.parametrize("launcher", [sums.total, sums.total_of_valid_blocks])
def test_partial_sums_get_a_fast_config_and_wrong_ones_are_barred(tune_program, device, launcher):
    kernel, x = summing({"BLOCK": [1024], "FAULT": ["wrong"]}), torch.rand(N, device=device)
    (outcome,) = tune_program(lambda: launcher(kernel, x))
    assert (outcome.statuses, outcome.winner.config["BLOCK"]) == ({"ok": 3, "wrong": 1}, 512)
    torch.testing.assert_close(launcher(kernel, x), x.sum())
    assert kernel.best_config.kwargs == {"BLOCK": 512}


def test_a_workload_is_followed_to_its_reduction(tuner):
    outcome = tune(tuner, sums.WITH_WORKLOAD.declaration, {"n": N, "dtype": "float32", "dtypes": "same"})
    assert (outcome.statuses, outcome.winner.config["BLOCK"]) == ({"ok": 3}, 512)


def also_indexed(kernel, x):
    written = sums.write_sums(kernel, x, x.new_zeros(N // 32))
    return written.sum(), written.tolist()


def seen_through_an_older_view(kernel, x):
    memory = x.new_zeros(N // 32)
    view = memory[:]
    return sums.write_sums(kernel, x, memory).sum(), view * x[: N // 32]


def branching_on_the_config(kernel, x):
    written = sums.write_sums(kernel, x, x.new_zeros(N // 32))
    return written.sum() if kernel.best_config.kwargs["BLOCK"] < 100 else written[1]


@pytest.mark.parametrize(
    "launcher",
    [
        lambda kernel, x: sums.total(kernel, x, 1),
        sums.total_of_garbage,
        functools.partial(sums.total_of_valid_blocks, spare=1),
        lambda kernel, x: sums.write_sums(kernel, x, x.new_zeros(N // 32)),
        also_indexed,
        seen_through_an_older_view,
        branching_on_the_config,
    ],
    ids=["by rows", "garbage", "one too many", "unused", "indexed", "older view", "branch"],
)
def test_other_uses_keep_the_defaults_layout(tune_program, device, launcher):
    kernel, x = summing(), torch.rand(N, device=device)
    (error,) = tune_program(lambda: launcher(kernel, x))
    assert isinstance(error, TiletuneError) and "`compare`" in str(error)
    launcher(kernel, x)
    assert kernel.best_config.kwargs == {"BLOCK": 32}


@pytest.mark.parametrize(("how", "in_launcher"), [("reversed", True), ("reversed", False), ("averaged", False)])
def test_an_equal_sum_is_no_evidence(tune_recorded, device, how, in_launcher):
    configs = [{"BLOCK": [64, 128], "HOW": ["kept"]}, {"BLOCK": [512], "HOW": [how]}]
    kernel, x = autotune(configs, ["n"])(sums.reorder), torch.rand(N, device=device)

    def summed_at_once():
        kernel[lambda meta: (N // meta["BLOCK"],)](x, out := torch.zeros_like(x), N)
        return out.sum()

    outcome = tune_recorded(summed_at_once if in_launcher else lambda: toys.launch(kernel, x).sum())
    assert (outcome.statuses, outcome.winner.config["HOW"]) == ({"ok": 2, "wrong": 1}, "kept")


def test_a_compare_function_may_ask_for_the_config(tune_recorded, device):
    kernel = summing(compare={"sums_ptr": lambda written, config: written[: N // config.kwargs["BLOCK"]].sum()})
    x, stale = torch.rand(N, device=device), torch.rand(N // 32, device=device)
    assert tune_recorded(lambda: sums.write_sums(kernel, x, stale)).statuses == {"ok": 3}


def test_the_recorder_leaves_no_trace_in_what_a_program_saves(record, device):
    kernel, x, saved = summing(), torch.rand(N, device=device), []

    def program():
        written = sums.write_sums(kernel, x, torch.empty(N // 32, device=device))
        saved.append(pickle.dumps((kernel.best_config.kwargs, written)))

    record(program)
    assert b"tiletune" not in saved[0] and pickle.loads(saved[0])[0] == {"BLOCK": 32}
