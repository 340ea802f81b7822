"""If Triton refuses one of a launcher's kernels, the launcher runs again, so earlier kernels must spare its inputs."""

import dataclasses

import pytest
import torch
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import KernelInterface

from tests.kernels.test_default_configs import AWKWARD
from tests.support.records import BUILT_IN
from tiletune.client.registry import find_kernel
from tiletune.core import grids
from tiletune.tuner.shapes import suite_shapes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def contents(inputs):
    return [each.untyped_storage().clone().cpu().tolist() for each in inputs if isinstance(each, torch.Tensor)]


def writes_before_its_last_kernel(tunable, config, inputs):
    before, launches, real = contents(inputs), [], KernelInterface.__getitem__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: launches.append(kernel))
        tunable.launch(config, *inputs)

        def refusing_the_last(kernel, grid):
            launches.pop()
            if not launches:
                raise OutOfResources(2, 1, "shared memory")
            return real(kernel, grid)

        patch.setattr(KernelInterface, "__getitem__", refusing_the_last)
        with pytest.raises(OutOfResources):
            tunable.launch(config, *inputs)
    return contents(inputs) != before


def one_config_per_algorithm(tunable, shape):
    configs = tunable.configs(shape)
    firsts = (next((each for each in configs if grids.contains([grid], each)), None) for grid in tunable.space)
    return [configs[0], *filter(None, firsts)]


@pytest.mark.parametrize("name", sorted(BUILT_IN))
def test_a_launcher_writes_to_its_inputs_only_in_its_last_kernel(device, name):
    tunable = find_kernel(name)
    for shape in [*suite_shapes(tunable, "tiny"), *map(tunable.spec.shape, AWKWARD.get(name, ()))]:
        inputs = tunable.make_inputs(shape, device)
        for config in one_config_per_algorithm(tunable, shape):
            assert not writes_before_its_last_kernel(tunable, config, inputs), (shape, config)


def test_an_earlier_write_is_noticed(device):
    swiglu = find_kernel("swiglu")
    twice = dataclasses.replace(swiglu, launch=lambda *arguments: [swiglu.launch(*arguments) for _ in range(2)])
    shape = swiglu.spec.shape(AWKWARD["swiglu"][0])
    assert writes_before_its_last_kernel(twice, swiglu.default(shape), swiglu.make_inputs(shape, device))
