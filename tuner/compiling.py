"""Separates compiling from launching.

A dry run of a launcher yields what each of its Triton kernels would compile. Another process, which needs no GPU,
compiles that into Triton's disk cache, where the real launch finds it.
"""

import contextlib
import functools
import json
import os
import pickle
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tiletune.client.registry import load_kernels
from tiletune.core.records import Status
from tiletune.tuner import portable
from tiletune.tuner.processes import explain

_DESCRIPTION = "_tiletune_description"


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int


class Request(NamedTuple):
    function: str | bytes
    """Its path, or itself if it has none."""
    specialization: bytes
    """Pickled, and passed only between this tuner's processes: JSON would lose named tuples."""
    options: str
    target: Target


class Verdict(NamedTuple):
    status: Status
    shared_memory: int = 0
    reason: str | None = None


@dataclass
class Launches:
    requests: list[Request] = field(default_factory=list)
    """The binaries that this process does not have yet."""
    shared_memory: int = 0
    """The most that any of the others needs."""


@contextlib.contextmanager
def watch_launches(dry: bool) -> Iterator[Launches]:
    """Notes every Triton launch in the block. If `dry`, nothing is compiled or launched."""
    import triton
    from triton.runtime.jit import JITFunction

    seen, real_run, real_hook = Launches(), JITFunction.run, triton.knobs.runtime.jit_cache_hook

    def run(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        binary = real_run(function, *args, warmup=warmup or dry, **kwargs)
        if binary is not None:
            seen.shared_memory = max(seen.shared_memory, binary.metadata.shared)
        return binary

    def skip_compiling(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        target = triton.runtime.driver.active.get_current_target()
        options = json.dumps(json.loads(compile["specialization_data"])["options"])
        # What cannot be pickled is compiled by the measuring process.
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, OSError):
            specialization = pickle.dumps((compile["signature"], compile["constants"], compile["configs"][0]))
            place = Target(target.backend, target.arch, target.warp_size)
            seen.requests.append(Request(_describe(fn.jit_function), specialization, options, place))
        return True

    JITFunction.run = run
    triton.knobs.runtime.jit_cache_hook = skip_compiling if dry else real_hook
    try:
        yield seen
    finally:
        JITFunction.run, triton.knobs.runtime.jit_cache_hook = real_run, real_hook


def aim_at(target: Target) -> None:
    """Makes Triton compile for `target` without opening a GPU."""
    import triton

    triton.runtime.driver.set_active(_AbsentGpu(target))


@dataclass(frozen=True)
class _AbsentGpu:
    target: Target

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*self.target)

    def get_current_device(self) -> Target:
        # Triton uses the device only as the key of its caches.
        return self.target

    def get_current_stream(self, device: Target) -> int:
        return 0


class Compiler:
    """Lives in a process of the compile pool."""

    def __init__(self, modules: Sequence[str]) -> None:
        os.nice(10)  # The measuring process must never wait for a core.
        os.environ.pop("TRITON_INTERPRET", None)
        load_kernels(modules)
        hash_triton()

    def compile(self, request: Request) -> Verdict:
        aim_at(request.target)
        function = _find(request.function) if isinstance(request.function, str) else _unpack(request.function)
        if function is None:
            return Verdict(Status.OK)  # The measuring process compiles it.
        listed = json.loads(request.options)
        options = {name: tuple(value) if isinstance(value, list) else value for name, value in listed.items()}
        function.device_caches[request.target]  # Sets up the function's compiler.
        source = function.ASTSource(function, *pickle.loads(request.specialization))
        try:
            binary = function.compile(source, options=options)
        except (OSError, MemoryError):
            raise  # The machine's fault, not the config's: a crash is tried again.
        except Exception as error:
            return Verdict(Status.COMPILE_ERROR, reason=explain(error))
        return Verdict(Status.OK, binary.metadata.shared)


def hash_triton() -> None:
    """Triton hashes its own library before its first compile; doing so early takes that off the critical path."""
    from triton.runtime import cache

    getattr(cache, "triton_key", lambda: None)()


def build_driver() -> None:
    """Triton compiles a C module for its driver on first use. Doing so early opens no GPU."""
    import triton

    triton.runtime.driver.active  # noqa: B018


def _describe(function: Any) -> str | bytes:
    if not hasattr(function, _DESCRIPTION):
        module = function.fn.__module__
        path = f"{module}:{function.fn.__qualname__}"
        is_found = module in sys.modules and _find(path) is function
        setattr(function, _DESCRIPTION, path if is_found else portable.pack(function))
    described: str | bytes = getattr(function, _DESCRIPTION)
    return described


@functools.lru_cache(64)
def _unpack(content: bytes) -> Any:
    try:
        return portable.unpack(content)
    except Exception:  # It may import a module that needs the GPU.
        return None


def _find(path: str) -> Any:
    from triton.runtime.jit import JITFunction

    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return None
    while found is not None and not isinstance(found, JITFunction):
        found = getattr(found, "fn", None)
    return found
