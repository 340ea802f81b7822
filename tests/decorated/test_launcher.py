"""The branches that are written for a program's launches pass on what `*` and `**` would."""

import pytest
import torch
import triton

from tests.decorated import toys
from tests.decorated.winners import serve
from tiletune.client import autotune
from tiletune.client.autotuning.launcher import Launcher

pytestmark = [pytest.mark.filterwarnings("ignore:tiletune"), pytest.mark.oldest_triton]

X, OUT = torch.ones(1), torch.ones(1)
GRID, USUAL = (1,), {"grid": (1,), "warmup": False, "num_warps": 4, "num_stages": 3}


@pytest.fixture(autouse=True)
def launches_return_their_arguments(monkeypatch):
    monkeypatch.setitem(vars(toys.double), "run", lambda *args, **kwargs: (args, kwargs))


def ways_to_pass(n):
    yield (X, OUT, n), {}
    yield (X, OUT, n), {"FAULT": "none"}
    yield (X, OUT, n), {"debug": False}
    yield (X, OUT), {"n": n}
    yield (X,), {"n": n, "out_ptr": OUT}
    yield (), {"x_ptr": X, "out_ptr": OUT, "n": n}


@pytest.mark.parametrize("order", [list, reversed])
def test_each_way_of_passing_the_arguments_gets_its_shapes_winner(order):
    winners = {8: {"BLOCK": 32}, 9: {"BLOCK": 64, "maxnreg": 128}}
    listed = [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64}, maxnreg=128)]
    kernel = autotune(listed, ["n"])(toys.double)
    serve(kernel, *(({"n": n}, winner) for n, winner in winners.items()))
    for n in [8, 9] * 3:
        for args, kwargs in order(list(ways_to_pass(n))):
            assert kernel[GRID](*args, **kwargs) == (args, kwargs | winners[n] | USUAL)


@pytest.mark.parametrize("names", [["kernel", "a0", "v0", "args"], ["in"], ["a b"], ["x=1) #"], ["ﬁ"], "abcdefghijklm"])
def test_keywords_of_any_name_and_number_are_passed_on(names):
    kernel, kwargs = autotune({"BLOCK": [16, 32]}, ["n"])(toys.double), {name: at for at, name in enumerate(names)}
    for _ in range(2):
        assert kernel[GRID](X, OUT, 8, **kwargs) == ((X, OUT, 8), kwargs | {"BLOCK": 16} | USUAL)


def test_a_keyword_that_the_config_has_too_is_an_error_on_a_hit():
    kernel = autotune({"BLOCK": [16, 32]}, ["n"])(toys.double)
    kernel[GRID](X, OUT, 8)
    for _ in range(2):
        with pytest.raises(TypeError, match="multiple values"):
            kernel[GRID](X, OUT, 8, num_warps=8)


def test_a_launcher_that_the_program_holds_follows_a_change_of_the_cache():
    kernel = autotune({"BLOCK": [16, 32]}, ["n"])(toys.double)
    kernel[GRID](X, OUT, 8)
    held = kernel[GRID]
    kernel.cache[8, "torch.float32", "torch.float32"] = kernel.configs[1]
    assert held(X, OUT, 8)[1]["BLOCK"] == 32


def test_hits_stop_asking_for_a_branch_whether_or_not_they_get_one(monkeypatch):
    kernel, lessons, learn = autotune({"BLOCK": [16, 32]}, ["n"])(toys.double), [], Launcher.learn
    monkeypatch.setattr(Launcher, "learn", lambda *args: (lessons.append(args[1:3]), learn(*args)))
    ways = list(ways_to_pass(8))
    for args, kwargs in ways[:2] * 3:
        kernel[GRID](*args, **kwargs)
    assert lessons == [(3, []), (3, ["FAULT"])]
    for args, kwargs in ways * 50:
        kernel[GRID](*args, **kwargs)
    assert len(lessons) < 20


def test_dynamo_can_trace_a_launcher_after_a_graph_break(monkeypatch):
    kernel, blocks = autotune({"BLOCK": [16, 32]}, ["n"])(toys.double), []
    monkeypatch.setitem(vars(toys.double), "run", torch.compiler.disable(lambda *a, **k: blocks.append(k["BLOCK"])))
    launcher = torch.compiler.disable(lambda: kernel[GRID])
    compiled = torch.compile(lambda x: launcher()(x + 1, OUT, 8), backend="eager")
    for _ in range(3):
        compiled(X)
    assert blocks == [16] * 3
