"""The names in a definition's source, and the values that they stand for."""

import ast
import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from tiletune.core.code_hash import values
from tiletune.core.code_hash.sources import (
    Definition,
    serialise,
)
from tiletune.core.code_hash.values import MISSING


def is_foreign_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in values.FOREIGN_PACKAGES


def literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return MISSING


@functools.lru_cache(1024)
def _undecorated(definition: Definition) -> ast.AST:
    node = copy.copy(definition.node)
    node.decorator_list = node.decorator_list[-1:]
    return ast.Module([node], [])


def undecorated_text(definition: Definition) -> str:
    return serialise(_undecorated(definition)) if hasattr(definition.node, "decorator_list") else definition.text


@functools.lru_cache(4096)
def naming_nodes(definition: Definition, is_undecorated: bool) -> list[ast.AST]:
    tree: Any = _undecorated(definition) if is_undecorated and hasattr(definition.node, "name") else definition.tree
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute | ast.Import | ast.ImportFrom)]


def default_nodes(definition: Definition) -> dict[str, ast.expr]:
    if (arguments := getattr(definition.node, "args", None)) is None:
        return {}
    pairs = [
        *zip([*arguments.posonlyargs, *arguments.args][::-1], arguments.defaults[::-1], strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {parameter.arg: node for parameter, node in pairs if node is not None}


def home_of(code: Any, name: str) -> Any:
    """The cell or the globals in which the name is kept."""
    if inspect.isclass(code):
        return visible_names(code)
    enclosed = code.__code__.co_freevars
    return code.__closure__[enclosed.index(name)] if name in enclosed else code.__globals__


def visible_names(code: Any) -> Mapping[str, Any]:
    if inspect.isclass(code):
        return getattr(sys.modules.get(code.__module__), "__dict__", {})
    scope = dict(code.__globals__)
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    for name in (*code.__code__.co_varnames, *code.__code__.co_cellvars):
        scope.pop(name, None)
    return scope


def evaluate(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id, MISSING)
    if isinstance(node, ast.Attribute):
        owner = evaluate(node.value, scope)
        if isinstance(owner, ModuleType) and not is_foreign_module(owner):
            return getattr(owner, node.attr, MISSING)
    return MISSING
