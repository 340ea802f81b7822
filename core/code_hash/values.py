"""Tells the kinds of values that code reads apart, and gives constants a text that is the same in every process."""

import enum
import functools
import inspect
import numbers
import sys
from collections import deque
from collections.abc import Iterable, Set
from types import MappingProxyType
from typing import Any

FOREIGN_PACKAGES = sys.stdlib_module_names | {"torch", "triton", "numpy"}
MISSING: Any = object()
MAPPINGS = (dict, MappingProxyType)
CONTAINERS = (*MAPPINGS, tuple, list, set, frozenset, deque)
JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
"""The arguments of `triton.jit` that change the binary."""


def package(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]


def foreign_to(roots: Iterable[Any]) -> Set[str]:
    """The packages whose code is not followed. tiletune's is followed only for its own kernels."""
    return FOREIGN_PACKAGES | ({"tiletune"} - {package(root.fn if is_jit(root) else root) for root in roots})


def packages_of(roots: Iterable[Any]) -> Set[str]:
    def innermost(root: Any) -> Any:
        if isinstance(root, functools.partial):
            return innermost(root.func)
        return root.fn if is_jit(root) else root

    return {package(innermost(root)) for root in roots}


def is_of_another_library(function: Any, own: Set[str]) -> bool:
    """Whether it is installed code with no part in kernels, such as a logging library's, whose state is its own."""
    scope, file = function.__globals__, function.__code__.co_filename
    if "triton" in scope or "tl" in scope or str(scope.get("__name__")).partition(".")[0] in own:
        return False
    return "site-packages" in file or "dist-packages" in file


def is_of_triton(value: Any) -> bool:
    return any(package(kind) == "triton" for kind in type(value).__mro__)


def is_jit(value: Any) -> bool:
    """Whether it is a jit function, compiled or interpreted, or a `constexpr_function`."""
    return is_of_triton(value) and inspect.isfunction(getattr(value, "fn", None))


def is_constexpr(value: Any) -> bool:
    return type(value).__name__ == "constexpr"


def is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | functools.partial) or is_jit(value)


def jit_option(jit: Any, name: str) -> Any:
    """Its value, in one form for all the ways to spell it, and None if it is off."""
    return normal_option(jit.fn, vars(jit).get(name, getattr(jit, "kwargs", {}).get(name)))


def normal_option(function: Any, value: Any) -> Any:
    if not value or not isinstance(value, Iterable):
        return bool(value) or None
    names = inspect.signature(function).parameters
    return [name for index, name in enumerate(names) if name in value or index in list(value)] or None


def plain_text(value: Any, named_as_constant: bool) -> str | None:
    """Text for a constant, else None. Lists and dicts count only under upper-case names: others may be caches."""
    if is_constexpr(value):
        return plain_text(value.value, True)
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return ascii(value)
    if type(value).__name__ == "dtype":
        return str(value)
    if isinstance(value, tuple | frozenset) or (named_as_constant and isinstance(value, list | set | dict)):
        return _joined(value, [plain_text(item, True) for item in _items(value)])
    return None


def full_text(value: Any, outer: tuple[int, ...] = ()) -> str | None:
    """Like `plain_text`, for every kind of constant."""
    if is_constexpr(value):
        return full_text(value.value, outer)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}={full_text(value.value, outer)}"
    if isinstance(value, CONTAINERS):
        if id(value) in outer:
            return None
        return _joined(value, [full_text(item, (*outer, id(value))) for item in _items(value)])
    if package(type(value)) == "numpy" and getattr(value, "shape", None) == () and not hasattr(value, "__len__"):
        return f"{value.dtype}({value.item()!a})"
    if (text := plain_text(value, False)) is not None:
        return text
    if isinstance(value, numbers.Number | range | slice) and package(type(value)) in FOREIGN_PACKAGES:
        return ascii(value)
    if package(type(value)) == "triton" and hasattr(type(value), "__members__"):  # An enum of Triton's C++ part.
        return f"{type(value).__name__}.{value.name}"
    return None


def foreign_name(value: Any, foreign: Set[str]) -> str | None:
    """The name of a function or class whose code is not followed, else None."""
    code = value.fn if is_jit(value) else value
    if inspect.isfunction(code):
        is_foreign = package(code) in foreign and is_foreign_function(code, foreign)
    elif inspect.ismethod(code) or not callable(code):
        return None
    else:
        is_foreign = package(code if isinstance(code, type) else type(code)) in foreign
        is_foreign = is_foreign and not hasattr(code, "__wrapped__")
    name = getattr(code, "__name__", None) if is_foreign else None
    return name if isinstance(name, str) else None


def is_foreign_function(function: Any, foreign: Set[str]) -> bool:
    """Goes by where its code lies, as a wrapper takes the `__module__` of what it wraps."""
    return str(function.__globals__.get("__name__")).partition(".")[0] in foreign


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, MAPPINGS) else container)


def _joined(container: Any, parts: list[str | None]) -> str | None:
    texts = [part for part in parts if part is not None]
    if len(texts) < len(parts):
        return None
    return "(" + ",".join(sorted(texts) if isinstance(container, set | frozenset) else texts) + ")"
