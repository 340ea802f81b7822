"""A size that is new needs no lookup once its bucket is settled, and still gets what a lookup would give."""

import random

import pytest
import torch
import triton

from tests.decorated import toys
from tests.decorated.winners import serve
from tiletune.client import autotune, refresh, resolver
from tiletune.client.resolver import Resolver

pytestmark = [pytest.mark.filterwarnings("ignore:tiletune"), pytest.mark.oldest_triton]

BLOCKS = {"BLOCK": [256, 16, 48, 64, 96]}
X = torch.ones(1)


@pytest.fixture
def block_of(monkeypatch):
    """The kernel itself is left out, as only the choice matters."""
    monkeypatch.setitem(vars(toys.double), "run", lambda *args, BLOCK, **options: BLOCK)
    return lambda kernel, n: kernel[(1,)](X, X, n)


@pytest.fixture
def lookups(monkeypatch):
    shapes, real = [], Resolver.candidates
    monkeypatch.setattr(Resolver, "candidates", lambda *args: (shapes.append(args[2]), real(*args))[1])
    return shapes


def whole_blocks(configs, named_args, **kwargs):
    return [each for each in configs if named_args["n"] % each.kwargs["BLOCK"] == 0] or configs[:1]


def in_place(configs, named_args, **kwargs):
    configs[0].kwargs["BLOCK"] = 256 if named_args["n"] % 3 else 128
    return configs


def renewed(configs, named_args, **kwargs):
    return [triton.Config(dict(each.kwargs)) for each in whole_blocks(configs, named_args)]


@pytest.mark.parametrize("options", [{"key": ["n"], "ranged": ["n"]}, {"key": [], "axes": {"n": lambda a: a["n"]}}])
def test_a_bucket_is_looked_up_once_although_another_config_has_a_fault(block_of, lookups, options):
    kernel = autotune(BLOCKS, **options)(toys.double)
    serve(kernel, ({"n": 200}, {"BLOCK": 64}), wrong=[({"n": 200}, {"BLOCK": 16})])
    assert {block_of(kernel, n) for n in range(129, 257)} == {64} and block_of(kernel, 257) == 64
    assert [shape["n"] for shape in lookups] == [129, 257]


def test_pruning_and_the_reset_still_come_once_for_each_new_size(block_of, lookups):
    pruned, resets = [], []

    def prune(configs, named_args, **kwargs):
        pruned.append(named_args["n"])
        return configs

    def reset(args, reset_only):
        resets.append((args["n"], args["BLOCK"], reset_only))

    kernel = autotune(BLOCKS, ["n"], {"early_config_prune": prune}, pre_hook=reset, ranged=["n"])(toys.double)
    for n in (200, 201, 200, 202, 201):
        block_of(kernel, n)
    assert (pruned, len(lookups)) == ([200, 201, 202], 1)
    refresh()
    for n in (201, 202, 203):
        block_of(kernel, n)
    assert resets == [(n, 256, True) for n in (200, 201, 202, 203)]


def test_a_model_of_new_sizes_leaves_the_kernels_list_alone(block_of, lookups):
    kernel = autotune(BLOCKS, ["n"], {"perf_model": lambda BLOCK, **_: BLOCK, "top_k": 2}, ranged=["n"])(toys.double)
    for n in (200, 201, 202):
        block_of(kernel, n)
    assert [each.kwargs["BLOCK"] for each in kernel.configs] == BLOCKS["BLOCK"] and len(lookups) == 1


RULES = [
    None,
    *({"early_config_prune": each} for each in (whole_blocks, in_place, renewed)),
    {"perf_model": lambda n, BLOCK, **_: -n % BLOCK, "top_k": 2},
]


@pytest.mark.parametrize("seed", range(15))
def test_each_size_gets_the_config_of_a_fresh_lookup(block_of, seed):
    chance = random.Random(seed)
    kernel = autotune(BLOCKS, ["n"], RULES[seed % len(RULES)], ranged=["n"])(toys.double)

    def results(count):
        return [({"n": chance.choice(sizes[1:])}, {"BLOCK": chance.choice(BLOCKS["BLOCK"])}) for _ in range(count)]

    def outcome(n):
        try:
            return block_of(kernel, n)
        except Exception as error:
            return type(error)

    sizes = [0, 1, 2, 33, 40, 47, 48, 49, 64, 65, 80, 96, 97, 112, 128]
    serve(kernel, *results(2), wrong=results(seed % 3))
    remembered = {n: outcome(n) for n in chance.sample(sizes, len(sizes))}
    for n in sizes:
        resolver.current_resolver.forget()
        assert remembered[n] == outcome(n), n


def test_a_tuple_of_configs_is_pruned_apart_for_an_integer_and_its_equal_float(block_of):
    def by_class(configs, named_args, **kwargs):
        return configs[1:2] if isinstance(named_args["n"], int) else configs[2:3]

    kernel = autotune(BLOCKS, ["n"], {"early_config_prune": by_class})(toys.double)
    kernel.configs = tuple(kernel.configs)
    assert [block_of(kernel, n) for n in (2, 2, 2.0, 2.0, 2)] == [16, 16, 48, 48, 16]
