"""Separates compiling from launching.

A dry run of a launcher yields what each of its Triton kernels would compile. Another process, which needs no GPU,
compiles that into Triton's disk cache, where the real launch finds it. The program reads that cache too, so a binary
that might come out differently in the other process is left to the real launch.
"""

import contextlib
import dataclasses
import hashlib
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tiletune.compat import compiler_settings, pickling, register_race, surroundings
from tiletune.compat.function_keys import order_free_key
from tiletune.core.code_hash import values
from tiletune.core.code_hash.reach import Reach
from tiletune.core.code_hash.uses import Path, Step

_DESCRIPTION = "_tiletune_description"
_GLUON = "triton.experimental.gluon.language."
_LARGEST_COPY = 2**20
_SCALARS = (type(None), bool, int, float, str)


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int


class Request(NamedTuple):
    function: str | bytes
    """Its path, or itself if it has none."""
    facts: str
    """A digest of its source and of the constants that it reads."""
    specialization: bytes
    """Pickled with the options, and passed only between this tuner's processes: JSON would lose named tuples."""
    settings: tuple[tuple[str, str], ...]
    key: str
    """A digest of the key under which the real launch will look in Triton's cache."""
    function_keys: tuple[str, str]
    """The function's part of that key, and its `order_free_key`."""
    target: Target
    copy: bytes | None = None
    """The function by value, if `function` is its path. Its module may import torch, which a copy seldom needs."""


class _Description(NamedTuple):
    function: str | bytes | None
    """None if only this process can compile it."""
    copy: bytes | None
    facts: str
    reached: Reach


@dataclass
class Launches:
    requests: list[Request] = field(default_factory=list)
    """The binaries that this process does not have yet."""
    shared_memory: int = 0
    """The most that any of the others needs."""
    may_race: bool = False
    """Whether one that was really launched has the fault that `register_race.py` describes."""


@contextlib.contextmanager
def watch_launches(dry: bool) -> Iterator[Launches]:
    """Notes every Triton launch in the block. If `dry`, nothing is compiled or launched."""
    from triton.runtime.jit import JITFunction

    seen, real_run, real_compile = Launches(), JITFunction.run, JITFunction._do_compile

    def run(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        binary = real_run(function, *args, warmup=warmup or dry, **kwargs)
        if binary is not None:
            seen.shared_memory = max(seen.shared_memory, binary.metadata.shared)
            seen.may_race = seen.may_race or (not dry and register_race.may_race(binary))
        return binary

    # Triton's `jit_cache_hook` would do, but it fails on constants that JSON cannot hold, such as a tuple of dtypes.
    def skip_compiling(function: Any, key: str, signature: Any, device: Any, *rest: Any) -> None:
        constants, options, attributes = rest[:3]
        if request := _request(function, device, (signature, constants, attributes), options):
            seen.requests.append(request)

    JITFunction.run, JITFunction._do_compile = run, skip_compiling if dry else real_compile
    try:
        yield seen
    finally:
        JITFunction.run, JITFunction._do_compile = real_run, real_compile


def _request(function: Any, device: Any, specialization: tuple[Any, Any, Any], options: Any) -> Request | None:
    """None if the real launch is to compile it."""
    settings, (signature, constants, _) = compiler_settings.current(), specialization
    # These read files or run code at each compile, and Triton's key may not show them.
    if settings.keys() & {compiler_settings.STAGES_HOOK, compiler_settings.OVERRIDE} or vars(options).get(
        "ir_override"
    ):
        return None
    described = _describe(function)
    given = (*signature.values(), *constants.values())
    if described.function is None or not _survives_copying(given, described.reached):
        return None
    try:
        key = source_and_key(function, device, specialization, options)[1]
        function_keys = function.cache_key, order_free_key(function, described.facts)
        content = pickling.pack_data((specialization, options))
    except Exception:  # If it is the kernel's fault, the real launch reports it.
        for code, _ in described.reached.functions.values():
            if str(getattr(code, "hash", None)).startswith("recursion:"):  # Triton would take this for its key.
                code.hash = None
        return None
    target = Target(**vars(function.device_caches[device][2]))
    knobs = tuple(sorted(settings.items()))
    return Request(described.function, described.facts, content, knobs, key, function_keys, target, described.copy)


def source_and_key(function: Any, device: Any, specialization: Any, options: Any) -> tuple[Any, str]:
    from triton._C.libtriton import get_cache_invalidating_env_vars
    from triton.runtime.cache import get_cache_key

    backend = function.device_caches[device][3]  # Also sets up the function's compiler.
    source = function.ASTSource(function, *specialization)
    key = get_cache_key(source, backend, options, get_cache_invalidating_env_vars())
    return source, hashlib.sha256(key.encode()).hexdigest()


def _survives_copying(value: Any, reached: Reach) -> bool:
    """Not a sentinel, an enum or a function: the kernel may compare it with its own, or read from it."""
    import triton.language as tl

    if isinstance(value, tuple):
        own = {name for kind in type(value).__mro__[:-2] for name in vars(kind)} - {*getattr(value, "_fields", ())}
        has_methods_in_use = any(Step(name) in reached.loose_reads for name in own if not name.startswith("_"))
        return not has_methods_in_use and all(_survives_copying(each, reached) for each in value)
    if values.is_constexpr(value):
        return _survives_copying(value.value, reached)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith(_GLUON):  # A layout.
        return all(_survives_copying(_as_tuples(each), reached) for each in vars(value).values())
    return type(value) in _SCALARS or (isinstance(value, tl.dtype) and pickling.dtype_name(value) is not None)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if type(value) is list else value


def _describe(function: Any) -> _Description:
    described: _Description | None = vars(function).get(_DESCRIPTION)
    if described is None or described.reached.watch.has_changed():
        reached, module = surroundings.reach_of([function]), function.fn.__module__
        form: str | bytes | None = None
        path, copy = f"{module}:{function.fn.__qualname__}", None
        # Equal strings and numbers may be one object here and two there.
        if all(_is_about_a_dtype(sides) for _, each in reached.functions.values() for sides in each.uses.identities):
            with contextlib.suppress(Exception):
                copy = pickling.pack(function)
            is_importable = module not in ("__main__", "__mp_main__") and module in sys.modules
            if is_importable and find_function(path) is function:
                form, copy = path, copy if len(copy or b"") <= _LARGEST_COPY else None
            else:
                form, copy = copy, None
        described = vars(function)[_DESCRIPTION] = _Description(form, copy, facts_digest(reached), reached)
    return described


def _is_about_a_dtype(sides: tuple[Path, Path]) -> bool:
    """Whether one side is such as `tl.float16`, whose identity a copy keeps."""
    import triton.language as tl

    return any(side.steps and isinstance(vars(tl).get(side.steps[-1].key), tl.dtype) for side in sides)


def facts_digest(reached: Reach) -> str:
    return hashlib.sha256(ascii(sorted(surroundings.facts(reached))).encode()).hexdigest()


def find_function(path: str) -> Any:
    from triton.runtime.jit import JITFunction

    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return None
    while found is not None and not isinstance(found, JITFunction):
        found = getattr(found, "fn", None)
    return found
