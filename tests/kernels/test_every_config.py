"""Every config of the built-in kernels, on shapes that are ragged in every way."""

import itertools

import pytest

from tests.kernels.common import outcome
from tiletune.client import Tolerance
from tiletune.core import grids
from tiletune.kernels.attention.tuning import ATTENTION
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE
from tiletune.kernels.moe.tuning import MOE
from tiletune.kernels.routing.tuning import ROUTING
from tiletune.kernels.swiglu.tuning import SWIGLU
from tiletune.tuner.checking.outputs import find_difference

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
    {"rows": 1021, "width": 400, "dtype": "bfloat16", "form": "silu"},
]
# Layouts with an odd number of rows and some empty ones. TMA can address the first two free sizes and not the next two.
MULTIPLIED = [
    {"block": block, "m": 11 * block, "n": 13 * block, "k": 9 * block, "density": 0.3, "batch": 7, **rest}
    for block in (16, 32, 64, 128)
    for rest in [
        {"mode": "sdd", "dtype": "bfloat16", "k": 328, "trans_a": block < 64, "trans_c": block == 64},
        {"mode": "dsd", "dtype": "bfloat16", "n": 1096, "trans_a": block in (32, 128), "pattern": "heavy"},
        {"mode": "sdd", "dtype": "float16", "k": 101, "trans_b": True, "pattern": "causal"},
        {"mode": "dds", "dtype": "float16", "m": 333, "trans_c": block > 32, "density": 0.15},
        {"mode": "sdd", "dtype": "float32", "k": 37, "tf32": True},
        {"mode": "dsd", "dtype": "float32", "n": 20, "tf32": True},
    ]
]
MULTIPLIED += [{**shape, "tf32": False} for shape in MULTIPLIED if shape["dtype"] == "float32"]
ATTENDED = [
    {"heads": 6, "causal": True, "dtype": "bfloat16", **rest}
    for rest in [
        {"batch": 301, "seqlen": 35, "headdim": 64, "group": 3, "lengths": "packed"},
        {"batch": 5, "seqlen": 1001, "headdim": 128, "lengths": "padded", "dtype": "float16"},
        {"batch": 3, "seqlen": 1333, "headdim": 64, "causal": False, "group": 2, "block": 128},
        {"batch": 7, "seqlen": 1333, "headdim": 128, "group": 2},
        {"batch": 2, "seqlen": 2111, "headdim": 128, "lengths": "packed", "block": 32},
    ]
]
LAYERS = [
    {"hidden": 2880, "width": 352, "experts": 24, "topk": 6, "dtype": "bfloat16", **rest}
    for rest in [
        {"tokens": 3, "width": 2880, "activation": "gpt_oss"},
        {"tokens": 61, "activation": "relu2", "dtype": "float16", "local_share": 0.5},
        {"tokens": 127, "activation": "gpt_oss", "transposed": True},
        {"tokens": 3001, "width": 192},
        *({"tokens": tokens, "weights": "mxfp4", "activation": "gpt_oss"} for tokens in (27, 127, 1001)),
        *({"tokens": tokens, "weights": "fp8_block", "hidden": 896, "width": 384} for tokens in (27, 127, 1001)),
        {"tokens": 127, "weights": "fp8_block", "local_share": 0.5},
    ]
]


def groups(tunable, shapes):
    """Configs that share binaries stay in one test, so that parallel tests do not compile the same ones."""
    for shape in map(tunable.spec.shape, shapes):
        by_block = {}
        for config in tunable.configs(shape):
            tile = config.get("BLOCK") or config.get("TILE_N"), config.get("TILE_K") or config.get("schedule")
            tile = (config["up_n"], config["down_n"]) if tunable is MOE else tile
            by_block.setdefault(tile, []).append(config)
        for block, configs in by_block.items():
            yield pytest.param(tunable, shape, configs, id="-".join(map(str, [tunable.name, *shape.values(), *block])))


def test_the_shapes_leave_out_no_config_that_any_shape_allows():
    covered = [config for shape in map(ROUTING.spec.shape, ROUTED) for config in ROUTING.configs(shape)]
    left_out = [config for config in grids.expand(ROUTING.space) if config not in covered]
    for tokens, experts, k in itertools.product(range(19), range(16), range(7)):
        shape = {"tokens": 2**tokens, "experts": 2**experts, "topk": 2**k, "dtype": "bfloat16"}
        assert k > experts or not [config for config in left_out if ROUTING.constraint(config, shape)], shape


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tunable", "shape", "configs"),
    [
        *groups(ROUTING, ROUTED),
        *groups(SWIGLU, ACTIVATED),
        *groups(BLOCKSPARSE, MULTIPLIED),
        *groups(ATTENTION, ATTENDED),
        *groups(MOE, LAYERS),
    ],
)
def test_each_passes_with_the_same_bits_each_time(device, tunable, shape, configs):
    inputs = tunable.make_inputs(shape, device)
    expected = outcome(tunable, inputs, tunable.reference)
    for config in configs:
        first, second = (outcome(tunable, inputs, tunable.launch, config) for _ in range(2))
        assert find_difference(first, expected, tunable.tolerance(shape)) is None, config
        assert find_difference(first, second, Tolerance(0, 0)) is None, config
