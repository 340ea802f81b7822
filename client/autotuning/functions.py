"""Functions that a launch is given as values: in its arguments, in a config, or as a config's hook.

A name does not identify one, as it may be edited or have a namesake, so they are known by their code.
"""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

from tiletune.core.code_hash.digest import HashedCode, hashed_code

_MOST_REMEMBERED = 4096
_PLAIN = frozenset({type(None), bool, int, float, str})

_hashed: dict[int, tuple[Any, HashedCode]] = {}


def is_function(value: Any) -> bool:
    return inspect.isfunction(getattr(value, "fn", value)) or isinstance(value, type | functools.partial)


def functions_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in _PLAIN:
        return
    if type(value).__name__ == "constexpr":
        yield from functions_in(path, value.value)
    elif is_function(value):
        yield path, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from functions_in(f"{path}.{index}", item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from functions_in(f"{path}.{field.name}", getattr(value, field.name))


def digest_of(function: Any) -> str:
    if (known := _hashed.get(id(function))) is None or known[1].is_stale():
        if len(_hashed) >= _MOST_REMEMBERED:
            _hashed.clear()
        known = _hashed[id(function)] = function, hashed_code(function)
    # Triton's own code is hashed by name alone, and `tl.exp` is not libdevice's `exp`.
    module = getattr(getattr(function, "fn", function), "__module__", None) or ""
    origin = module if module.partition(".")[0] == "triton" else ""
    return hashlib.sha256(f"{origin}{known[1].digest}".encode()).hexdigest()[:10]
