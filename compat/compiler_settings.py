"""Triton's settings that change a kernel's binary, whether they come from the environment or from `triton.knobs`."""

import contextlib
import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tiletune.core.code_hash.digest import code_hash
from tiletune.core.errors import BadInput
from tiletune.core.records import Build

STAGES_HOOK = "add_stages_inspection_hook"
OVERRIDE, OVERRIDE_DIR = "TRITON_KERNEL_OVERRIDE", "TRITON_OVERRIDE_DIR"
_LIBDEVICE, _PTXAS_OPTIONS = "TRITON_LIBDEVICE_PATH", "PTXAS_OPTIONS"
_PTXAS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")
_PATHS = (OVERRIDE_DIR, _LIBDEVICE, "LLVM_PASS_PLUGIN_PATH", "TRITON_PLUGIN_PATHS", "TRITON_SWAP_MIR")

# These tables hold what Triton's own list of cache-invalidating variables lacks, or knows only from the environment.
_KNOBS = {
    "compilation": "override enable_asan allow_non_constexpr_globals fpsan_homomorphic_casts"
    " dump_ir_extract_di_local_variables",
    "runtime": "override_arch",
    "language": "fp32_default default_fp_fusion force_disable_fp_fusion",
    "nvidia": "ptxas ptxas_blackwell disable_ptxas_opt mock_ptx_version libdevice_path",
    "amd": "codegen_path use_buffer_ops use_buffer_atomics buffer_ops_analyze_small_tensor_range use_block_pingpong"
    " use_in_thread_transpose use_async_copy use_coexec_scheduler use_expert_scheduling scalarize_packed_fops"
    " swap_mir swap_mir_enable_misched",
}
_READ_AT_IMPORT = {
    "TRITON_DEBUG": ("runtime", "debug"),
    "TRITON_INSTRUMENTATION_MODE": ("compilation", "instrumentation_mode"),
}
_ONLY_REPORTS = re.compile("DUMP|TIMING|DIAGNOSTICS|LLVM_DEBUG|MULTITHREADING|VERSION_CHECK|LINE_INFO|USE_IR_LOC")
_TRUE = ("1", "true", "on", "yes", "y")

_stages_hooks: dict[str, Any] = {}


class _Knob(NamedTuple):
    group: Any
    name: str
    descriptor: Any


def current() -> dict[str, str]:
    """The settings in force that differ from Triton's defaults, by the names of their environment variables."""
    knobs, listed_by_triton, cuda_options, known = _triton()
    found = {
        variable: {"true": "1"}.get(value, value)
        for variable, value in listed_by_triton().items()
        if variable not in known and value not in ("", "false") and not _ONLY_REPORTS.search(variable)
    }
    getenv = knobs.getenv
    for variable, (group, name, descriptor) in known.items():
        value = group.__dict__[name] if name in group.__dict__ else getenv(variable)
        if value is not None and (text := _unless_default(variable, descriptor, value)):
            found[variable] = text
    for variable, (group, name) in _READ_AT_IMPORT.items():
        if value := getattr(getattr(knobs, group), name):
            found[variable] = "1" if value is True else str(value)
    if cuda_options and cuda_options.ptx_options:  # Triton copies this knob on import, and ignores it from then on.
        found[_PTXAS_OPTIONS] = cuda_options.ptx_options
    if OVERRIDE in found:
        found[OVERRIDE_DIR] = os.path.abspath(knobs.cache.override_dir)  # noqa: PTH100
    if (hook := stages_hook()) is not None:
        found[STAGES_HOOK] = next((name for name, each in _stages_hooks.items() if each is hook), None) or (
            remember_stages_hook(code_hash(hook), hook)
        )
    return found


@contextlib.contextmanager
def applied(settings: Mapping[str, str]) -> Iterator[None]:
    """Puts exactly these settings in force in the block. They are a result of `current`, perhaps another process's."""
    before = current()
    with contextlib.ExitStack() as undo:
        for variable in before.keys() | settings.keys():
            if before.get(variable) != settings.get(variable):
                _change(variable, settings.get(variable), undo)
        yield


def build_of(code: str) -> Build:
    """The build of the code with this hash. Settings in force add "+" and their digest to the hash."""
    import triton

    if settings := current():
        facts = sorted((variable, _meaning(variable, value)) for variable, value in settings.items())
        code += "+" + hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]
    return Build(triton.__version__, code)


def stages_hook() -> Any:
    """The function with which the program changes the compiler's passes, if any."""
    return getattr(_triton()[0].runtime, STAGES_HOOK, None)


def remember_stages_hook(name: str, hook: Any) -> str:
    """Settings hold only the hook's name, so another process must be given the hook before it applies them."""
    _stages_hooks[name] = hook
    return name


@functools.cache
def _triton() -> tuple[Any, Callable[[], dict[str, str]], Any, dict[str, _Knob]]:
    from triton import knobs
    from triton._C.libtriton import get_cache_invalidating_env_vars

    try:
        from triton.backends.nvidia.compiler import CUDAOptions
    except ImportError:  # A Triton built for AMD alone.
        CUDAOptions = None
    known = {
        descriptor.key: _Knob(getattr(knobs, group), name, descriptor)
        for group, names in _KNOBS.items()
        for name, descriptor in getattr(knobs, group).knob_descriptors.items()
        if name in names.split()
    }
    return knobs, get_cache_invalidating_env_vars, CUDAOptions, known


def _unless_default(variable: str, descriptor: Any, value: Any) -> str | None:
    if type(descriptor).__name__ in ("env_bool", "env_opt_bool"):
        is_on = value.lower() in _TRUE if isinstance(value, str) else bool(value)
        return None if is_on == getattr(descriptor, "default", None) else str(int(is_on))
    text = str(value)
    if variable in _PTXAS:  # Triton falls back on its own if that one does not run.
        return None if _ptxas_version(text) in (None, _ptxas_version(descriptor.default_path)) else text
    if variable == _LIBDEVICE and text:
        return None if _is_bundled_libdevice(text) else text
    return text  # TRITON_F32_DEFAULT=tf32 too is a change: it overrules `allow_tf32=False`.


@functools.cache
def _ptxas_version(path: str) -> str | None:
    try:
        output = subprocess.check_output([path, "--version"], stderr=subprocess.STDOUT, text=True, errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"release \d+\.\d+.*", output)
    return found[0] if found else None


@functools.cache
def _is_bundled_libdevice(path: str) -> bool:
    bundled = Path(_triton()[0].__file__).parent / "backends/nvidia/lib/libdevice.10.bc"
    return _contents(Path(path)) == _contents(bundled)


def _meaning(variable: str, value: str) -> object:
    """Paths differ between machines, so what lies there counts."""
    if variable in _PTXAS:
        return _ptxas_version(value)
    return [_contents(Path(path)) for path in value.split(os.pathsep) if path] if variable in _PATHS else value


def _contents(path: Path) -> object:
    try:
        if path.is_dir():  # Triton makes an empty folder for each kernel that it looks up.
            files = sorted(each for each in path.rglob("*") if each.is_file())
            return [(str(each.relative_to(path)), _contents(each)) for each in files]
        status = path.stat()
        return _file_digest(path, status.st_mtime_ns, status.st_size)
    except OSError:
        return None


@functools.lru_cache(1024)
def _file_digest(path: Path, *version: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _change(variable: str, value: str | None, undo: contextlib.ExitStack) -> None:
    knobs, _, cuda_options, known = _triton()

    def replace(owner: Any, name: str, new: Any) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, new)

    if variable == STAGES_HOOK:
        if value is not None and value not in _stages_hooks:
            raise BadInput(f"the program compiles with a {STAGES_HOOK} that this process does not have")
        return replace(knobs.runtime, STAGES_HOOK, value and _stages_hooks[value])
    undo.callback(_put, os.environ, variable, os.environ.get(variable))
    _put(os.environ, variable, value)
    if variable in _READ_AT_IMPORT:
        group, name = _READ_AT_IMPORT[variable]
        replace(getattr(knobs, group), name, value is not None if name == "debug" else value or "")
    elif variable == _PTXAS_OPTIONS and cuda_options:
        create = cuda_options.__init__
        names = create.__code__.co_varnames[: create.__code__.co_argcount][-len(create.__defaults__) :]
        defaults = dict(zip(names, create.__defaults__, strict=True)) | {"ptx_options": value}
        replace(create, "__defaults__", tuple(defaults.values()))
        replace(cuda_options, "ptx_options", value)
    elif variable in known or variable == OVERRIDE_DIR:  # A knob that was assigned hides the environment.
        owner, name = known[variable][:2] if variable in known else (knobs.cache, "override_dir")
        if name in vars(owner):
            undo.callback(vars(owner).__setitem__, name, vars(owner).pop(name))
    if cuda_options and variable in (*_PTXAS, "TRITON_MOCK_PTX_VERSION"):
        _forget_ptxas()
        undo.callback(_forget_ptxas)


def _put(environment: Any, variable: str, value: str | None) -> None:
    if value is None:
        environment.pop(variable, None)
    else:
        environment[variable] = value


def _forget_ptxas() -> None:
    """Triton remembers the first version that it saw, and would file another ptxas's binaries under it."""
    from triton.backends.nvidia import compiler

    for name in ("get_ptxas_version", "get_features"):
        getattr(getattr(compiler, name, None), "cache_clear", lambda: None)()
