"""An output may be laid out by the config, but only where the program is seen to reduce it."""

import functools
import pickle

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.conftest import HAS_GPU
from tests.decorated import partial_sums as sums
from tests.decorated import toys
from tests.support.tuning import tune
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


@triton.jit
def column_parts(x_ptr, parts_ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHAT: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + rows[:, None] * 32 + columns)
    tl.store(parts_ptr + tl.program_id(0) * 32 + columns, tl.sum(x, 0) if WHAT == "sum" else tl.max(x, 0))


@pytest.mark.parametrize(
    ("what", "use", "passing"),
    [
        ("sum", lambda parts: torch.sum(parts, 0, out=parts.new_empty(32)), 4),
        ("max", lambda parts: parts.max(0).values + 1, 4),
        ("max", lambda parts: parts.max(0).indices + 1, 2),
    ],
    ids=["out", "maxima", "their places"],
)
def test_a_caller_may_reduce_what_one_dimension_of_the_grid_lays_out(tune_recorded, device, what, use, passing):
    kernel = autotune({"ROWS": [4, 16], "COLUMNS": [8, 32]}, [])(column_parts)

    def parts_of(x):
        kernel[lambda meta: (32 // meta["ROWS"], 32 // meta["COLUMNS"])](x, parts := x.new_zeros(8, 32), WHAT=what)
        return parts

    assert tune_recorded(lambda: use(parts_of(torch.rand(32, 32, device=device)))).statuses["ok"] == passing


@pytest.mark.parametrize(("returns_it", "statuses"), [(False, {"ok": 3}), (True, {"ok": 2, "wrong": 1})])
def test_other_values_with_one_sum_pass_only_if_they_never_leave_the_launcher(
    tune_recorded, device, returns_it, statuses
):
    configs = [{"BLOCK": [64, 128], "HOW": ["kept"]}, {"BLOCK": [512], "HOW": ["averaged"]}]
    kernel, x = autotune(configs, ["n"])(sums.reorder), torch.rand(N, device=device)

    def launcher():
        kernel[lambda meta: (N // meta["BLOCK"],)](x, out := torch.zeros_like(x), N)
        return out.sum(), out if returns_it else None

    def program():
        launcher()

    assert tune_recorded(program).statuses == statuses


def test_a_later_launch_whose_output_is_indexed_takes_the_evidence_away(tune_program, device):
    kernel, x = summing(), torch.rand(N, device=device)

    def program():
        for use in (torch.sum, torch.Tensor.tolist):
            use(sums.write_sums(kernel, x, x.new_zeros(N // 32)))

    assert isinstance(tune_program(program)[0], TiletuneError)


def test_a_sum_of_elements_that_nobody_wrote_excuses_nothing(tune_recorded, device):
    kernel = autotune([{"BLOCK": [32, 64]}, {"BLOCK": [512], "FAULT": ["wrong"]}], ["n"])(toys.double)

    def program():
        toys.launch(kernel, torch.rand(N, device=device), out := torch.empty(N + 8, device=device))
        return out.sum()

    assert tune_recorded(program).statuses == {"ok": 2, "wrong": 1}


def test_a_followed_output_works_as_any_tensor(record, device):
    kernel, x = toys.variant("followed"), torch.rand(64, 1, device=device)

    def program():
        y = toys.launch(kernel, x)
        torch.testing.assert_close(y, torch.nn.Parameter(2 * x))
        y = toys.launch(kernel, x)
        assert [y[np.arange(size)].sum().item() for size in (2, 3)] == [(2 * x[:size]).sum().item() for size in (2, 3)]
        torch.utils.swap_tensors(toys.launch(kernel, x), x.clone())

    assert len(record(program).tasks) == 1
