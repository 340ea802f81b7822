"""Finds the value behind a name in one call of a function."""

import ast
import contextlib
import importlib.util
import sys
from collections.abc import Set
from types import ModuleType
from typing import Any

from tiletune.core.code_hash.lookups import (
    Watch,
    is_transparent,
    look_up,
    namespace_of,
)
from tiletune.core.code_hash.reads import Way
from tiletune.core.code_hash.sources import run_imports
from tiletune.core.code_hash.uses import Path, Step, Uses
from tiletune.core.code_hash.values import MISSING

Bound = dict[str, Any]


class Scope:
    """`bound` holds the arguments that are known."""

    def __init__(self, function: Any, uses: Uses, bound: Bound, foreign: Set[str]) -> None:
        self._function, self.parameters, self._bound, self._foreign = function, uses.parameters, bound, foreign
        self._imports = self._places_of(function, uses.imports)

    def start(self, name: str | None, watch: Watch) -> tuple[Any, Step, Any, Way | None]:
        """The owner, step and value of a path's root, and the way in which it is read."""
        function, step = self._function, Step(name)
        if name is None:
            return None, step, MISSING, None
        if name in self.parameters:
            if self._bound.get(name, MISSING) is not MISSING:
                return function, step, self._bound[name], None
            return function, step, defaults_of(function).get(name, MISSING), "default"
        if name in self._imports:
            owner, step = self._imports[name]
            if isinstance(owner, ModuleType) and not is_transparent(owner, self._foreign):
                return owner, step, MISSING, None
            return namespace_of(owner), Step(step.key), watch.entry(namespace_of(owner), step.key), "name"
        if name in (enclosed := function.__code__.co_freevars):
            cell = function.__closure__[enclosed.index(name)]
            return cell, step, look_up(cell, step, watch, self._foreign)[1], "name"
        if name not in function.__globals__:
            return function.__globals__, step, MISSING, None
        return function.__globals__, step, watch.entry(function.__globals__, name), "name"

    def peek(self, path: Path) -> Any:
        """The value at a path, which is not counted as read."""
        value = self.start(path.root, watch := Watch())[2]
        for step in path.steps:
            is_open = step.is_item or is_transparent(value, self._foreign)
            value = look_up(value, step, watch, self._foreign)[1] if is_open and step.key is not ... else MISSING
        return value

    def _places_of(self, function: Any, nodes: list[Any]) -> dict[str, tuple[Any, Step]]:
        """The place from which each imported name comes."""
        bound = run_imports(nodes, function.__module__, self._foreign) if nodes else {}
        places: dict[str, tuple[Any, Step]] = {name: (bound, Step(name, True)) for name in bound}
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                with contextlib.suppress(ImportError, KeyError):
                    source = "." * node.level + (node.module or "")
                    module = sys.modules[importlib.util.resolve_name(source, function.__globals__.get("__package__"))]
                    places |= {each.asname or each.name: (module, Step(each.name)) for each in node.names}
        return places


def defaults_of(function: Any) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)) | (function.__kwdefaults__ or {})
