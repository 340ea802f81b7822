"""The service's knowledge of the built-in kernels' configs, against the kernels' own."""

import random
import subprocess
import sys

import pytest

from tiletune.client.registry import find_kernel, load_kernels
from tiletune.core import grids, spaces
from tiletune.tuner.shapes import suite_shapes


def shapes_near_the_suites(tunable):
    """Each suite shape, then with each ranged axis in turn halved, doubled and just beyond its value."""
    found = {}
    for shape in (shape for suite in tunable.suites for shape in suite_shapes(tunable, suite)):
        found[tuple(shape.values())] = shape
        for axis in (axis for axis in tunable.axes if axis.ranged):
            value = shape[axis.name]
            nearby = (value / 2, min(1, value * 2)) if axis.kind == "float" else (-(-value // 2), value * 2, value + 1)
            for other in (shape | {axis.name: each} for each in nearby):
                found[tuple(other.values())] = other
    return found.values()


def test_every_built_in_kernel_is_listed():
    own = {name for name, each in load_kernels().items() if each.module.startswith("tiletune.kernels.")}
    assert own == spaces.BUILT_IN


@pytest.mark.parametrize("name", sorted(spaces.BUILT_IN))
def test_it_allows_what_the_kernel_allows(name):
    tunable = find_kernel(name)
    suites = [shape for suite in tunable.suites for shape in suite_shapes(tunable, suite)]
    if tunable.parts:  # The whole space is too large to list.
        chance = random.Random(0)
        drawn = ({name: chance.choice(grid[name]) for name in grid} for grid in chance.choices(tunable.space, k=1000))
        configs, suites = [*tunable.configs(suites[0]), *tunable.configs(suites[-1]), *drawn], []
    else:
        configs = list(grids.expand(tunable.space))
    for number, shape in enumerate(shapes_near_the_suites(tunable)):
        # Neighbours take turns with the configs, as all pairs would be millions.
        tried = configs if shape in suites else configs[number % 37 :: 37]
        accepted = tunable.configs(shape) if shape in suites else [c for c in tried if tunable.allows(c, shape)]
        assert all(tunable.allows(config, shape) for config in accepted[:3])
        default = tunable.default(shape)
        allowed = [config for config in tried if config != default and spaces.allows(name, config, shape)]
        assert allowed == [config for config in accepted if config != default], shape
        assert spaces.allows(name, default, shape)


def test_a_default_outside_the_grids_is_allowed_only_for_its_own_shapes():
    routing = find_kernel("routing")
    wide, usual = (routing.spec.shape({"tokens": 64, "experts": e, "topk": 2, "dtype": "bf16"}) for e in (9000, 128))
    config = routing.default(wide)
    assert not grids.contains(routing.space, config)
    assert (spaces.allows("routing", config, wide), spaces.allows("routing", config, usual)) == (True, False)


@pytest.mark.parametrize("name", sorted(spaces.BUILT_IN))
def test_configs_and_shapes_of_other_revisions_raise_nothing(name):
    tunable = find_kernel(name)
    shape = suite_shapes(tunable, next(iter(tunable.suites)))[0]
    # Without one of these keys, a config is another kernel's.
    config = [each for each in tunable.configs(shape) if not each.keys() & {"SPECIALISE", "BY_COLUMNS"}][-1]
    for key, value in config.items():
        assert not spaces.allows(name, {k: v for k, v in config.items() if k != key}, shape)
        for other in (None, "text", 3.5, [value], float(value) if isinstance(value, int) else 0):
            changed = config | {key: other}
            assert spaces.allows(name, changed, shape) is tunable.allows(changed, shape) is False
    assert not spaces.allows(name, config | {"NEW": 1}, shape)
    assert spaces.allows(name, config, shape | {"new": 1})
    for axis in shape:
        without = {k: v for k, v in shape.items() if k != axis}
        for changed in (without, *(shape | {axis: other} for other in (None, "text", 0, 2.5))):
            assert all(isinstance(spaces.allows(name, each, changed), bool) for each in (config, {}))


def test_asking_needs_no_kernel_code_and_loads_only_that_family():
    program = """
import sys
from tiletune.core import spaces
assert not [name for name in sys.modules if name.startswith("tiletune.core.spaces.")]
spaces.allows("swiglu", {}, {})
assert "tiletune.core.spaces.routing" not in sys.modules
for name in spaces.BUILT_IN:
    spaces.allows(name, {}, {})
assert not {"torch", "triton", "numpy", "tiletune.kernels", "tiletune.client"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
