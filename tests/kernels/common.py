import random

import torch

from tiletune.kernels.shared.arguments import ROUNDING
from tiletune.tuner.checking.copies import copy_inputs
from tiletune.tuner.checking.outputs import poisoned_allocations
from tiletune.tuner.checking.tensors import leaves

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SEEDS = range(48 if torch.cuda.is_available() else 24)


def rounding(dtype):
    return ROUNDING[str(dtype).removeprefix("torch.")] + 4e-6


def poisoned(function, *args, **kwargs):
    with poisoned_allocations():
        return function(*args, **kwargs)


def outcome(tunable, inputs, function, *config):
    """What it returns for a copy of the inputs, and those of them that it updates."""
    copies = copy_inputs(inputs)
    return poisoned(function, *config, *copies), [copies[position] for position in tunable.mutates]


def sample_configs(tunable, count, **axes):
    configs = tunable.configs(tunable.spec.shape(axes))
    return [configs[0], *random.Random(str(axes)).sample(configs[1:], min(count, len(configs) - 1))]


def assert_same_leaves(result, expected):
    ours, theirs = leaves(result), leaves(expected)
    assert ours.keys() == theirs.keys()
    for path, wanted in theirs.items():
        if not isinstance(wanted, torch.Tensor):
            assert ours[path] == wanted, path
            continue
        rtol, atol = (rounding(wanted.dtype), 1e-7) if wanted.is_floating_point() else (0, 0)
        torch.testing.assert_close(
            ours[path], wanted, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text, path=path: f"{path}: {text}"
        )
