"""Signatures, backends, and what the compiler makes of the helpers."""

import ast
import inspect
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.test_compile import run_uninterpreted
from tiletune.compat import drivers as backends
from tiletune.kernels import helpers

pytestmark = pytest.mark.oldest_triton

ON_THE_HOST = {"triton_builtin", "set_driver_to_cpu", "set_driver_to_gpu"}


def parameters(source):
    """Of each function, with `tl.constexpr(x)` read as x."""

    def default(node):
        return node and tl.constexpr(eval(ast.unparse(node), {"tl": tl})).value

    return {
        node.name: (
            [argument.arg for argument in node.args.args],
            [argument.arg for argument in node.args.kwonlyargs],
            [default(value) for value in node.args.defaults + node.args.kw_defaults],
        )
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and node.name in helpers.__all__
    }


def test_parameters_are_those_of_torchs_helpers():
    # From the source, as importing Inductor takes seconds and its builtins hide their parameters.
    theirs = parameters((Path(torch.__file__).parent / "_inductor/runtime/triton_helpers.py").read_text())
    functions = [getattr(helpers, name) for name in helpers.__all__]
    assert parameters("\n".join(inspect.getsource(getattr(each, "fn", each)) for each in functions)) == theirs
    assert len(theirs) == 38


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    targets = ["sm_90"] if torch.cuda.is_available() else ["sm_90", "sm_80", "gfx942"]
    return json.loads(run_uninterpreted(tmp_path_factory.mktemp("compiled"), "helper_compile", *targets))


def test_every_helper_compiles_without_inductor(compiled):
    called = re.findall(r"helpers\.(\w+)\(", Path(__file__).with_name("helper_compile.py").read_text())
    assert set(called) == set(helpers.__all__) - ON_THE_HOST
    assert not compiled["imported_inductor"]


def test_backend_options_are_the_active_targets(compiled):
    assert compiled["sm_90"]["warp_size"] == 32
    assert "gfx942" not in compiled or compiled["gfx942"]["warp_size"] == 64


def test_a_callers_assertion_is_compiled_only_for_debugging(compiled):
    assert "__assertfail" in compiled["sm_90"]["debugged"]
    assert "__assertfail" not in compiled["sm_90"]["on_integers"]


@pytest.mark.parametrize(("kernel", "waits"), [("scan", 2), ("scan_64", 2), ("barrier", 1)])
def test_every_wait_acquires_and_can_fail_without_debugging(compiled, kernel, waits):
    ptx = compiled["sm_90"][kernel]
    assert len(re.findall(r"ld\.global\.gpu\.acquire|ld\.acquire\.gpu", ptx)) == 2 * waits
    assert ptx.count("%globaltimer") == 2 * waits
    assert "__assertfail" in ptx
    assert "gfx942" not in compiled or "s_trap" in compiled["gfx942"][kernel]


def test_what_was_written_before_a_flag_is_released_with_it(compiled):
    def order(kernel):
        return " ".join(re.findall(r"bar\.sync|(?<=atom\.global\.gpu\.)\w+", compiled["sm_90"][kernel]))

    assert "bar.sync release" in order("barrier")
    assert re.findall("relaxed|release", order("scan_64")) == ["relaxed", "release"] * 2


@pytest.fixture
def install(monkeypatch):
    """Stands in for Triton's backends and its choice among them."""
    choice = SimpleNamespace(active=None)
    choice.set_active = lambda driver: setattr(choice, "active", driver)
    monkeypatch.setattr(backends, "driver", choice)

    def with_backends(**is_active):
        drivers = {
            name: type(name, (), {"is_active": staticmethod(lambda on=on: on)}) for name, on in is_active.items()
        }
        monkeypatch.setattr(backends, "backends", {name: SimpleNamespace(driver=drivers[name]) for name in drivers})
        return choice

    return with_backends


def test_the_driver_changes_only_when_it_must(install):
    choice = install(cpu=True, amd=False, nvidia=True)
    helpers.set_driver_to_cpu()
    assert type(choice.active).__name__ == "cpu"
    helpers.set_driver_to_gpu()
    first = choice.active
    helpers.set_driver_to_gpu()
    assert type(first).__name__ == "nvidia"
    assert choice.active is first


def test_no_cpu_backend_warns_and_no_gpu_raises(install):
    choice = install(nvidia=False)
    with pytest.warns(UserWarning, match="no active CPU backend"):
        helpers.set_driver_to_cpu()
    install(cpu=True, nvidia=False)
    with pytest.raises(RuntimeError, match="no active GPU backend"):
        helpers.set_driver_to_gpu()
    assert choice.active is None


def test_tritons_own_backends_are_found():
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="no active GPU backend"):
            helpers.set_driver_to_gpu()
    else:
        active = triton.runtime.driver.active
        helpers.set_driver_to_gpu()
        assert triton.runtime.driver.active is active
