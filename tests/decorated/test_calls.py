"""The spelled-out call passes what `*` and `**` would."""

from types import SimpleNamespace

import pytest

from tiletune.client.autotuning.calls import call_with


@pytest.mark.parametrize("args", [(), (1,), (1, 2, 3)])
@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("name", ["BLOCK", "kernel", "a0", "v0", "in", "a b", "x=1) #", "ﬁ"])
def test_any_names_and_any_number_of_arguments(name, count, args):
    kernel, options = SimpleNamespace(run=lambda *args, **kwargs: (args, kwargs)), {name: 64, "warmup": False}
    assert call_with(options, count)(kernel, (4,), args) == (args, {"grid": (4,), **options})
