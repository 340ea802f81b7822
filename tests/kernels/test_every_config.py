"""Every config of routing and SwiGLU, on shapes that are ragged in every way."""

import itertools

import pytest

from tests.kernels.common import poisoned
from tiletune.client import Tolerance
from tiletune.core import grids
from tiletune.kernels.routing.tuning import ROUTING
from tiletune.kernels.swiglu.tuning import SWIGLU
from tiletune.tuner.checking import find_difference
from tiletune.tuner.inputs import copy_inputs

# Tokens, experts and picks. Between them they allow every config that any shape does.
SIZES = [
    *[(3, 384, 50), (3, 1000, 6), (3, 2000, 50), (13, 160, 50), (13, 384, 6), (27, 384, 6), (101, 2, 2), (201, 12, 1)],
    *[(999, 120, 2), (4097, 160, 6), (9001, 6, 3), (9001, 384, 3), (30001, 24, 2), (60001, 6, 1), (60001, 12, 1)],
]
ROUTED = [
    *[{"tokens": t, "experts": e, "topk": k, "dtype": "float16" if t % 3 else "bfloat16"} for t, e, k in SIZES],
    {"tokens": 1999, "experts": 160, "topk": 6, "dtype": "float32", "sm_first": True},
]
ACTIVATED = [
    {"rows": 1021, "width": 2878, "dtype": "bfloat16"},
    {"rows": 77, "width": 5762, "dtype": "float8_e4m3fn", "tracked": True},
]


def groups(tunable, shapes):
    """Configs that share binaries stay in one test, so that parallel tests do not compile the same ones."""
    for shape in map(tunable.spec.shape, shapes):
        by_block = {}
        for config in tunable.configs(shape):
            by_block.setdefault(config.get("BLOCK"), []).append(config)
        for block, configs in by_block.items():
            yield pytest.param(tunable, shape, configs, id="-".join(map(str, [*shape.values(), block])))


def test_the_shapes_leave_out_no_config_that_any_shape_allows():
    covered = [config for shape in map(ROUTING.spec.shape, ROUTED) for config in ROUTING.configs(shape)]
    left_out = [config for config in grids.expand(ROUTING.space) if config not in covered]
    for tokens, experts, k in itertools.product(range(19), range(16), range(7)):
        shape = {"tokens": 2**tokens, "experts": 2**experts, "topk": 2**k, "dtype": "bfloat16"}
        assert k > experts or not [config for config in left_out if ROUTING.constraint(config, shape)], shape


@pytest.mark.gpu
@pytest.mark.parametrize(("tunable", "shape", "configs"), [*groups(ROUTING, ROUTED), *groups(SWIGLU, ACTIVATED)])
def test_each_passes_with_the_same_bits_each_time(device, tunable, shape, configs):
    def outcome(function, *config):
        copies = copy_inputs(inputs)
        return poisoned(function, *config, *copies), [copies[position] for position in tunable.mutates]

    inputs = tunable.make_inputs(shape, device)
    expected = outcome(tunable.reference)
    for config in configs:
        first, second = outcome(tunable.launch, config), outcome(tunable.launch, config)
        assert find_difference(first, expected, tunable.tolerance(shape)) is None, config
        assert find_difference(first, second, Tolerance(0, 0)) is None, config
