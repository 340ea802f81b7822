"""A launch does what one under `triton.autotune` does, and never takes a config that was chosen for something else."""

import copy
import importlib.util
import itertools
import types

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import autotune as tritons

from tests.decorated import toys
from tests.decorated.winners import serve
from tiletune.client import autotune, refresh

pytestmark = [pytest.mark.filterwarnings("ignore:tiletune has no winner"), pytest.mark.oldest_triton]

NUMBERS = itertools.count()


def configs(*blocks):
    return [triton.Config({"BLOCK": block}) for block in blocks]


def untimed(call, quantiles):
    """All configs tie, so Triton takes the first, as an untuned launch does."""
    return [1.0] * 3


def both(scenario):
    """What a scenario gives, which must be the same under either decorator."""
    ours, theirs = (scenario(lambda *a, own=each, **k: own(*a, **k, do_bench=untimed)) for each in (autotune, tritons))
    assert ours == theirs
    return ours


def block_of(kernel, device, n=8):
    toys.launch(kernel, torch.ones(n, device=device))
    return kernel.best_config.kwargs["BLOCK"]


def adds_to_old_contents(kernel, device, n=8, dtype=torch.float32):
    x = torch.ones(n, dtype=dtype, device=device)
    return toys.launch(kernel, x, x.clone(), FAULT="atomic")[0].item() == 3


@pytest.mark.parametrize(
    "clearing",
    [{"reset_to_zero": ["out_ptr"]}, {"pre_hook": lambda args, reset_only=False: args["out_ptr"].zero_()}],
    ids=["reset_to_zero", "pre_hook"],
)
def test_only_the_first_launch_of_a_key_is_cleared(device, clearing):
    def scenario(decorator):
        kernel, lone = (decorator(configs(*blocks), ["n"], **clearing)(toys.double) for blocks in ((64, 128), (64,)))
        adds = [adds_to_old_contents(kernel, device, n) for n in (8, 8, 7, 8)]
        refresh()
        adds += [adds_to_old_contents(kernel, device), adds_to_old_contents(kernel, device, dtype=torch.float16)]
        kernel.cache.clear()
        return [*adds, adds_to_old_contents(kernel, device), adds_to_old_contents(lone, device)]

    assert both(scenario) == [False, True, False, True, True, False, False, True]


def test_a_key_is_not_rounded_for_that_and_a_warm_up_is_no_launch(device):
    kernel = autotune(configs(64, 128), ["n"], reset_to_zero=["out_ptr"], ranged=["n"])(toys.double)
    kernel.warmup(x := torch.ones(7, device=device), x, 7, grid=(1,), FAULT="atomic")
    assert x.all() and [adds_to_old_contents(kernel, device, n) for n in (7, 8, 7)] == [False, False, True]


def test_a_lone_survivor_is_cleared_only_if_the_installed_triton_would(device):
    rules = {"early_config_prune": lambda listed, args, **kwargs: listed[:1]}
    both(
        lambda decorator: adds_to_old_contents(
            decorator(configs(64, 128), ["n"], rules, ["out_ptr"])(toys.double), device
        )
    )


@pytest.mark.gpu
def test_a_captured_first_launch_clears_nothing(device):
    kernel, graph = autotune(configs(64, 128), ["n"], reset_to_zero=["out_ptr"])(toys.double), torch.cuda.CUDAGraph()
    x, out = torch.ones(2, 8, device=device)
    with torch.cuda.graph(graph):
        toys.launch(kernel, x, out, FAULT="atomic")
    for _ in range(2):
        graph.replay()
    assert out.eq(5).all()


EDITS = {
    "slice": lambda kernel, own: kernel.configs.__setitem__(slice(None), own[2:]),
    "own list": lambda kernel, own: own.__delitem__(slice(2)),
    "values": lambda kernel, own: own[0].kwargs.update(BLOCK=64),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_the_configs_counts_at_once(device, edit):
    def scenario(decorator):
        kernel = decorator(own := configs(16, 32, 64), ["n"])(toys.double)
        blocks = [block_of(kernel, device) for _ in range(2)]
        EDITS[edit](kernel, own)
        with pytest.MonkeyPatch.context() as patch:
            run = toys.double.run
            patch.setitem(vars(toys.double), "run", lambda *a, **k: (blocks.append(k["BLOCK"]), run(*a, **k)))
            block_of(kernel, device)
        return blocks

    assert both(scenario) == [16, 16, 64]


def test_a_winner_that_is_replaced_in_the_list_is_not_launched_again(device):
    kernel = autotune(configs(16, 32), ["n"])(toys.double)
    serve(kernel, ({"n": 8}, {"BLOCK": 32}))
    assert block_of(kernel, device) == 32
    kernel.configs[1] = triton.Config({"BLOCK": 64})
    assert block_of(kernel, device) == 16


def test_a_copy_has_configs_and_a_function_of_its_own(device):
    kernel = autotune(configs(16, 32), ["n"])(toys.double)
    serve(kernel, ({"n": 8}, {"BLOCK": 32}))
    assert block_of(kernel, device) == 32
    pinned, rewrapped = copy.copy(kernel), copy.copy(kernel)
    pinned.configs = configs(64)
    rewrapped.fn = triton.heuristics({"FAULT": lambda args: "none"})(toys.double)
    assert [block_of(each, device) for each in (pinned, rewrapped, kernel)] == [64, 16, 32]


@triton.jit
def total(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out_ptr, tl.sum(tl.load(x_ptr + offsets, offsets < n, 0)))


def total_of(kernel, x):
    kernel[(1,)](x, out := x.new_zeros(1), len(x))
    return out.item()


def test_a_tensor_in_the_key_is_pruned_for_anew(device):
    rules = {
        "early_config_prune": lambda listed, args, **_: [c for c in listed if c.kwargs["BLOCK"] >= args["x_ptr"][0]]
    }

    def scenario(decorator):
        kernel = decorator(configs(16, 64, 128), ["x_ptr"], rules)(total)
        return [total_of(kernel, torch.full([64], fill, device=device)) for fill in (1.0, 64.0)]

    assert both(scenario) == [16, 64 * 64]


def test_a_winner_for_a_tensor_in_the_key_is_for_its_size(device):
    kernel = autotune(configs(64, 16), ["x_ptr"])(total)
    serve(kernel, ({"x_ptr": "tensor(8)"}, {"BLOCK": 16}))
    assert [(total_of(kernel, torch.ones(n, device=device)), kernel.best_config.kwargs["BLOCK"]) for n in (8, 64)] == [
        (8, 16),
        (64, 64),
    ]


@pytest.fixture
def function_of(tmp_path):
    """Jit functions that all have one name."""

    def make(formula):
        path = tmp_path / f"namesake{next(NUMBERS)}.py"
        path.write_text(f"import triton, triton.language as tl\n@triton.jit\ndef finish(x):\n    return {formula}\n")
        module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("namesake", path))
        spec.loader.exec_module(module)
        return module.finish

    return make


@triton.jit
def apply(out_ptr, FINISH: tl.constexpr, BLOCK: tl.constexpr = 1):
    tl.store(out_ptr, FINISH(tl.load(out_ptr)))


def test_configs_whose_functions_share_a_name_are_told_apart(device, function_of):
    listed = [triton.Config({"FINISH": function_of(formula)}) for formula in ("x * 0.25", "x / 3")]
    autotune(listed, [], default=listed[1])(apply)[(1,)](out := torch.full([1], 12.0, device=device))
    assert out.item() == 4


@pytest.mark.parametrize("key", [["FINISH"], []])
def test_a_winner_counts_only_for_the_function_that_it_was_given(device, function_of, key):
    kernel, out = autotune(configs(1, 2), key)(apply), torch.ones(1, device=device)
    checked, same, edited = map(function_of, ("x + x", "x  +  x", "x * x"))
    serve(kernel, (kernel.declaration.shape_of({"out_ptr": out, "FINISH": checked}), {"BLOCK": 2}))
    blocks = []
    for function in (checked, edited, same, checked):
        kernel[(1,)](out, function)
        blocks.append(kernel.best_config.kwargs["BLOCK"])
    assert blocks == [2, 1, 2, 2]


def hook_that_clears(count):
    return lambda args: args["out_ptr"][:count].zero_()


def test_a_winner_counts_only_with_the_hook_that_it_was_checked_with(device):
    def make(*hooks, blocks=(16, 32, 64)):
        listed = [triton.Config({"BLOCK": b}, pre_hook=hook) for b, hook in zip(blocks, hooks, strict=False)]
        return autotune(listed, ["n"])(toys.double)

    whole, half = hook_that_clears(8), hook_that_clears(4)
    serve(make(None, whole, whole), ({"n": 8}, {"BLOCK": 32}))
    later = [(None, hook_that_clears(8), whole), (None, half, whole), (None, None, whole)]
    assert [block_of(make(*hooks), device) for hooks in later] == [32, 16, 16]
    assert make(whole, whole).declaration.build == make(whole, whole, whole).declaration.build
    twins = make(whole, half, blocks=(16, 16)).declaration
    assert len({str(each) for each in twins.configs({})}) == 2


def test_a_winner_counts_only_for_the_constants_and_settings_that_it_was_checked_with(device, monkeypatch):
    constants = types.SimpleNamespace(fault="none")
    kernel = autotune(configs(16, 32), ["n"])(triton.heuristics({"FAULT": lambda args: constants.fault})(toys.double))
    serve(kernel, ({"n": 8}, {"BLOCK": 32}))
    blocks = []
    for owner, name, value in [(constants, "fault", "wrong"), (triton.knobs.language, "fp32_default", "ieee")]:
        # An assigned knob hides its variable even when it is set back; the scope removes it.
        with triton.knobs.language.scope(), monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            refresh()
            blocks.append(block_of(kernel, device))
        refresh()
        blocks.append(block_of(kernel, device))
    assert blocks == [16, 32, 16, 32]
