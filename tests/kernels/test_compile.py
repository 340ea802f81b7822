import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from tests.support.records import BUILT_IN
from tiletune.client.registry import find_kernel

SMALLEST_SHARED_MEMORY = 65536


def run_uninterpreted(folder, module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", f"tests.kernels.{module}", *arguments],
        cwd=Path(__file__).parents[2],
        env={**environment, "TRITON_CACHE_DIR": str(folder / "triton")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.oldest_triton
def test_a_direct_launch_calls_the_binary_that_triton_would(tmp_path):
    assert run_uninterpreted(tmp_path, "direct_launches") == "11 binaries\n"


def test_a_plan_makes_the_launches_of_the_call_that_it_stands_for(tmp_path):
    assert run_uninterpreted(tmp_path, "planned_launches") == "checked\n"


@pytest.mark.oldest_triton
def test_a_config_that_may_race_cannot_pass_on_a_triton_with_that_fault(tmp_path):
    first = "compile_error True" if triton.__version__.startswith(("3.6.", "3.7.", "3.8.")) else "ok False"
    assert run_uninterpreted(tmp_path, "register_races").splitlines() == [first, "ok False", "ok False"]


@pytest.mark.oldest_triton
@pytest.mark.parametrize("which", ["defaults", pytest.param("all", marks=pytest.mark.exhaustive)])
def test_no_product_reads_registers_that_its_loop_is_writing(which, tmp_path):
    assert run_uninterpreted(tmp_path, "register_operands", which) == ""


@pytest.mark.oldest_triton
def test_the_specialised_kernels_compile_in_the_pool_fit_the_card_and_overlap_their_products(tmp_path):
    names = run_uninterpreted(tmp_path, "specialised_compiles").split()
    assert names == [name for name in ("attend_in_groups", "square_product", "strip_product") for _ in range(2)]


@pytest.mark.parametrize(
    "arguments",
    [
        "sm_90",
        "gfx942 --only-defaults",
        pytest.param("sm_80", marks=pytest.mark.exhaustive),
        pytest.param("gfx942", marks=pytest.mark.exhaustive),
        pytest.param("sm_90 --only-defaults", marks=[pytest.mark.oldest_triton, pytest.mark.exhaustive]),
    ],
)
def test_kernels_compile_and_launches_find_the_pools_binaries(arguments, tmp_path):
    report = json.loads(run_uninterpreted(tmp_path, "cross_compile", *arguments.split()))
    assert {entry["kernel"] for entry in report if entry["verdicts"]} == {*BUILT_IN, "ceiling_copy"}
    for entry in report:
        assert all(status == "ok" for status, *_ in entry["verdicts"]), entry
        assert entry["source"] == find_kernel(entry["kernel"]).build.source
        assert all(entry["cached"]), entry
        assert len(entry["cached"]) >= len(entry["verdicts"])
        if entry["default"]:
            assert all(shared <= SMALLEST_SHARED_MEMORY for _, shared, *_ in entry["verdicts"]), entry


@pytest.mark.parametrize(
    "arguments",
    [
        # The test above compiles the defaults for the other two to the end.
        "--quick sm_80 sm_89 sm_100 sm_120",
        pytest.param(
            "--quick sm_80 sm_89 sm_100 sm_120 gfx942", marks=[pytest.mark.oldest_triton, pytest.mark.exhaustive]
        ),
        *(
            pytest.param(arch, marks=pytest.mark.exhaustive)
            for arch in ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942")
        ),
    ],
)
def test_an_untuned_launch_compiles_and_fits_the_card(arguments, tmp_path):
    report = json.loads(run_uninterpreted(tmp_path, "default_compiles", *arguments.split()))
    assert {entry["kernel"] for entry in report} == BUILT_IN
    assert [entry for entry in report if entry["refusal"]] == []


@pytest.mark.exhaustive
@pytest.mark.timeout(0)
@pytest.mark.parametrize("kernel", sorted(BUILT_IN))
def test_the_early_look_agrees_with_the_full_compile_on_a_whole_space(kernel, tmp_path):
    assert run_uninterpreted(tmp_path, "early_looks", kernel, "all")
