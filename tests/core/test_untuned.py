"""What a built-in kernel launches where it has no winner."""

import dataclasses
import json
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.in_process import tiletune_json
from tests.support.records import H100, H200, RUN, SPECS
from tiletune.client import Client, resolver
from tiletune.client.registry import find_kernel
from tiletune.core import snapshots
from tiletune.core.devices import Device
from tiletune.core.lookup.index import WinnerIndex
from tiletune.core.records import Build, Fault, Problem, Status, Trial
from tiletune.core.spaces import fitted
from tiletune.core.spaces.spares import with_spare
from tiletune.core.values import describe

ROOT = Path(__file__).parents[2]
PRODUCT = {"mode": "dsd", "block": 16, "m": 32768, "n": 32768, "k": 32768, "density": 0.5, "dtype": "float16"}


def offered(device=H200, **axes):
    kernel = find_kernel("blocksparse")
    found = resolver.Resolver().candidates(kernel, kernel.spec.shape(PRODUCT | axes), device, reports=False)
    return [each.answer for each in found]


def test_the_shipped_rules_and_their_figures_are_what_the_script_gives(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fit_defaults.py", "--output", str(file := tmp_path / "rules.json")])
    runpy.run_path(str(ROOT / "scripts" / "fit_defaults.py"), run_name="__main__")
    assert file.read_text() == fitted.RULES_PATH.read_text()
    assert capsys.readouterr().out in (ROOT / "docs" / "benchmarks.md").read_text()


def test_a_launch_tries_the_fitted_default_then_the_plain_one_and_then_a_spare(store):
    first, plain, spare = offered()
    kernel, shape = find_kernel("blocksparse"), SPECS["blocksparse"].shape(PRODUCT)
    assert [(each.match, each.fitted) for each in (first, plain, spare)] == [
        ("default", is_fitted) for is_fitted in (True, False, False)
    ]
    assert (plain.config, kernel.baseline(shape, H100)) == (kernel.default(shape), first.config)
    assert all(kernel.allows(each.config, shape) for each in (first, spare))
    store.register(H200, [])
    asked = "blocksparse", *describe(PRODUCT).split(), "--device", H200.name
    assert store.best("blocksparse", PRODUCT, H200) == first
    assert tiletune_json("best", *asked) == tiletune_json("explain", *asked)["answer"] == dataclasses.asdict(first)


@pytest.mark.shipped
def test_a_client_that_names_the_device_gets_the_fitted_default():
    assert Client().best("blocksparse", device=H200.name, **PRODUCT) == offered()[0]


@pytest.mark.parametrize(
    "change",
    [
        {"device": Device("NVIDIA A100", "sm_80")},
        {"dtype": "float32"},
    ],
)
def test_the_rules_say_nothing_of_what_is_unlike_their_trials(change):
    assert not any(each.fitted for each in offered(**change))


def test_the_rules_choose_by_size_and_never_choose_tma_for_rows_that_it_cannot_address():
    large, small, ragged = (offered(block=64, **sizes)[0] for sizes in ({}, {"m": 256, "n": 256}, {"n": 32767}))
    assert (large.fitted, large.config["SPECIALISE"], large.config["TILE_N"]) == (True, True, 256)
    assert (small.fitted, small.config["TILE_N"], small.config["num_stages"]) == (True, 64, 7)
    assert not ragged.config.get("TMA") and "SPECIALISE" not in ragged.config


@pytest.mark.parametrize(
    ("axes", "can_address"),
    [
        ({"mode": "dds", "m": 32767}, True),
        ({"mode": "dds", "m": 32767, "trans_c": True}, False),
        ({"mode": "dsd", "n": 32767, "trans_b": True}, False),
        ({"mode": "sdd", "k": 32767, "trans_a": True}, True),
        ({"mode": "sdd", "k": 32767}, False),
    ],
)
def test_an_odd_size_rules_out_tma_only_along_rows(axes, can_address):
    config = offered(block=64, **axes)[0].config
    assert bool(config.get("TMA") or "SPECIALISE" in config) == can_address


def test_the_rules_expect_plain_loads_to_be_slow_where_16_does_not_divide_the_rows():
    def estimates(n):
        return fitted.estimates("blocksparse", SPECS["blocksparse"].shape(PRODUCT | {"n": n}), H200).times

    aligned, unaligned = estimates(256), estimates(248)
    slower = [json.loads(config) for config, time in aligned.items() if unaligned[config] > 1.2 * time]
    assert slower and not any(config.get("TMA") or "SPECIALISE" in config for config in slower)


def winners_of_cubes():
    on_h200 = (winner for winner in snapshots.shipped().winners if winner.problem.device.name == H200.name)
    return [winner for winner in on_h200 if all(winner.problem.shape.get(size) == 4096 for size in "mnk")]


def lookups(index, **axes):
    """A dsd product whose nearest shipped winner, that of 4096³, has the largest tiles."""
    axes = PRODUCT | {"block": 64, "m": 4096, "n": 4096, "k": 4096, "density": 0.25, "dtype": "bfloat16"} | axes
    return next(index.candidates("blocksparse", SPECS["blocksparse"].shape(axes), H200)), axes


@pytest.mark.shipped
def test_a_shipped_winner_of_another_bucket_yields_to_a_clearly_faster_fitted_default(monkeypatch):
    shipped = winners_of_cubes()
    index, own = (WinnerIndex(SPECS.values(), [dataclasses.replace(w, shipped=s) for w in shipped]) for s in (1, 0))
    assert lookups(index, mode="dds", m=8192)[0].match == "nearest_shape"
    (answer, axes), borrowed = (lookups(index, m=1024, n=1024), lookups(own, m=1024, n=1024)[0])
    assert (answer.fitted, borrowed.match, borrowed.config != answer.config) == (True, "nearest_shape", True)
    axes |= {"n": 1028}  # Here the other shipped winners yield too.
    assert (fresh := Client().best("blocksparse", device=H200.name, **axes)).fitted

    monkeypatch.setenv("TILETUNE_ON_MISS", "error")
    kernel = find_kernel("blocksparse")
    shape = kernel.spec.shape(axes)
    assert next(resolver.Resolver().candidates(kernel, shape, H200)).answer == fresh

    failed = Problem(kernel.name, shape | {"block": 128}, H200, kernel.build)
    index.add(Fault(failed, answer.config, Status.WRONG, ""))
    assert lookups(index, m=1024, n=1024)[0].config == borrowed.config


@pytest.mark.shipped
def test_a_shipped_winner_yields_on_rows_that_tma_cannot_address_too():
    index = WinnerIndex(SPECS.values(), snapshots.shipped().winners)
    answer = lookups(index, m=1024, n=1028)[0]
    assert (answer.fitted, answer.config.get("TMA"), "SPECIALISE" in answer.config) == (True, False, False)


@pytest.mark.shipped
@pytest.mark.parametrize(
    ("change", "device", "match"),
    [({"dtype": "float16"}, H200, "other_dtype"), ({"m": 1024, "n": 2048}, H100, "similar_device")],
)
def test_your_own_winner_is_lent_unless_an_outpaced_one_was_nearer(change, device, match):
    shipped = winners_of_cubes()
    axes = SPECS["blocksparse"].shape(lookups(index := WinnerIndex(SPECS.values(), shipped))[1])
    (twin,) = (each for each in shipped if each.problem.shape == axes)
    problem = dataclasses.replace(twin.problem, shape=axes | change, device=device)
    index.add(dataclasses.replace(twin, problem=problem, shipped=False))
    answer = lookups(index, m=1024, n=1024)[0]
    assert (answer.match, answer.shape) == (match, problem.shape)


def test_a_fitted_default_that_has_failed_anywhere_is_left_out(store, tmp_path, monkeypatch):
    first, *others = offered()
    kernel = find_kernel("blocksparse")
    store.register(H100, [kernel.spec])
    failed = Problem(kernel.name, kernel.spec.shape(PRODUCT | {"m": 4096, "dtype": "bfloat16"}), H100, kernel.build)
    store.add_trials(failed, RUN, [Trial(first.config, Status.WRONG)])
    tiletune_json("export", file := tmp_path / "faults.json")
    monkeypatch.setenv("TILETUNE_SNAPSHOT", str(file))
    assert offered() == others
    assert store.best(kernel.name, PRODUCT, H200).config is None


@pytest.mark.parametrize(("triton", "is_first"), [("3.6.0", True), ("3.7.1", True), ("3.9.0", False), ("", False)])
def test_the_spare_goes_first_where_the_default_is_known_not_to_compile(triton, is_first):
    default = find_kernel("blocksparse").default(shape := SPECS["blocksparse"].shape(PRODUCT))
    order = with_spare("blocksparse", default, shape, Device("NVIDIA B200", "sm_100"), Build(triton, ""))
    assert order.index(default) == is_first
