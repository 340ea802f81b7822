import os
import shutil
from pathlib import Path

import pytest
import triton
from triton import knobs
from triton.backends.nvidia.compiler import CUDAOptions

from tests.support.toy_kernels import DOUBLE
from tiletune.compat.compiler_settings import applied, build_of, current
from tiletune.core.errors import BadInput
from tiletune.core.records import Build

pytestmark = pytest.mark.oldest_triton

PLAIN = Build(triton.__version__, "code")


@pytest.fixture(autouse=True)
def default_settings():
    with applied({}):
        yield


def write_ptxas(path, version):
    path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V{version}.1'\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("TRITON_F32_DEFAULT", "ieee"),
        ("TRITON_DEFAULT_FP_FUSION", "0"),
        ("DISABLE_LLVM_OPT", "1"),
        ("DISABLE_LLVM_OPT", "disable-lsr"),
        ("DISABLE_MMA_V3", "1"),
        ("AMDGCN_SCALARIZE_PACKED_FOPS", "1"),
    ],
)
def test_a_variable_that_changes_the_binary_changes_the_build(monkeypatch, variable, value):
    before = DOUBLE.build
    monkeypatch.setenv(variable, value)
    assert current() == {variable: value}
    assert DOUBLE.build.source.startswith(before.source + "+")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("TRITON_DEFAULT_FP_FUSION", "true"),
        ("DISABLE_LLVM_OPT", "0"),
        ("TRITON_F32_DEFAULT", ""),
        ("MLIR_ENABLE_DUMP", "1"),
        ("TRITON_CACHE_DIR", "elsewhere"),
        ("TRITON_OVERRIDE_DIR", "unused"),
        ("TRITON_PTXAS_PATH", "no such program"),
        ("TRITON_PTXAS_PATH", type(knobs.nvidia).__dict__["ptxas"].default_path),
    ],
)
def test_defaults_and_reports_leave_the_build_alone(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert build_of("code") == PLAIN


def test_a_knob_counts_as_its_variable_does_and_is_restored(monkeypatch):
    with knobs.language.scope():
        monkeypatch.setattr(knobs, "propagate_env", False)
        knobs.language.default_fp_fusion = False
        assert current() == {"TRITON_DEFAULT_FP_FUSION": "0"}
        with applied({"TRITON_F32_DEFAULT": "ieee"}):
            assert (knobs.language.default_fp_fusion, knobs.language.fp32_default) == (True, "ieee")
        assert (knobs.language.default_fp_fusion, knobs.language.fp32_default) == (False, None)


def test_what_triton_reads_only_on_import_is_applied_too():
    settings, environment = {"PTXAS_OPTIONS": "-O1", "TRITON_DEBUG": "1"}, dict(os.environ)
    with pytest.raises(KeyError), applied(settings):
        assert (CUDAOptions().ptx_options, knobs.runtime.debug, current()) == ("-O1", True, settings)
        raise KeyError
    assert (CUDAOptions().ptx_options, knobs.runtime.debug, dict(os.environ)) == (None, False, environment)


def test_ptxas_counts_by_its_version(tmp_path):
    def build_with(name, version):
        with applied({"TRITON_PTXAS_PATH": write_ptxas(tmp_path / name, version)}):
            assert knobs.nvidia.ptxas.version == version
            return build_of("code")

    assert PLAIN != build_with("a", "12.1") == build_with("b", "12.1") != build_with("c", "12.2")


def test_libdevice_and_overrides_count_by_their_contents(tmp_path, monkeypatch):
    bundled = Path(triton.__file__).parent / "backends/nvidia/lib/libdevice.10.bc"
    with applied({"TRITON_LIBDEVICE_PATH": str(shutil.copy(bundled, tmp_path / "copy.bc"))}):
        assert build_of("code") == PLAIN
    (other := tmp_path / "other.bc").write_text("other")
    with applied({"TRITON_LIBDEVICE_PATH": str(other)}):
        assert build_of("code") != PLAIN
    with applied({"TRITON_KERNEL_OVERRIDE": "1", "TRITON_OVERRIDE_DIR": str(tmp_path)}):
        before = build_of("code")
        other.write_text("edited by hand")
        assert PLAIN != before != build_of("code")


def test_a_hook_into_the_compilers_stages_counts(monkeypatch):
    def hook(*arguments):
        return "key", "hash"

    monkeypatch.setattr(knobs.runtime, "add_stages_inspection_hook", hook)
    settings = current()
    assert build_of("code") != PLAIN
    with applied({}):
        assert knobs.runtime.add_stages_inspection_hook is None
        with applied(settings):
            assert knobs.runtime.add_stages_inspection_hook is hook
    with pytest.raises(BadInput, match="does not have"), applied(dict.fromkeys(settings, "another")):
        pass
