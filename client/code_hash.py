"""Hashes a function together with what it calls and the constants it reads.

Comments, docstrings, formatting and line numbers are left out, and the result is the same on every Python version
and in Triton's interpreter.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping, Set
from types import ModuleType
from typing import Any, cast

_FOREIGN_PACKAGES = sys.stdlib_module_names | {"torch", "triton", "numpy"}
_UNHASHED_FIELDS = frozenset({"ctx", "kind", "type_comment", "returns"})
_MISSING = object()


def code_hash(*roots: Any, undecorated: Any = None) -> str:
    """Follows all code but that of Python, torch, Triton and numpy, and tiletune's only for its own kernels.

    Of the function `undecorated` only the innermost decorator counts, as the others hold its search space.
    """
    foreign = _FOREIGN_PACKAGES | ({"tiletune"} - {_package(root) for root in roots})
    digest = hashlib.sha256()
    waiting, seen = list(roots), {}
    while waiting:
        value = waiting.pop(0)
        if id(value) in seen:
            continue
        seen[id(value)] = value  # Kept alive, so that its id is not used again.
        if not (inspect.isfunction(value) or inspect.isclass(value)):
            if isinstance(value, functools.partial):
                digest.update(
                    ascii([_constant(each, True) for each in (*value.args, *value.keywords.items())]).encode()
                )
            waiting += _parts(value, foreign)
        elif hasattr(value, "__wrapped__"):
            waiting.append(value.__wrapped__)
        elif _package(value) in foreign or (tree := _parse(value)) is None:
            digest.update(value.__qualname__.encode() if any(value is root for root in roots) else b"")
        else:
            if value is undecorated:
                del getattr(cast(ast.Module, tree).body[0], "decorator_list", [])[:-1]
            digest.update(_serialise(tree).encode())
            for name, used in _references(tree, {**_scope(value), **_imports(tree, value, foreign)}):
                if (constant := _constant(used, name.isupper())) is not None:
                    digest.update(f"{name}={constant}".encode())
                else:
                    waiting.append(used)
    return digest.hexdigest()[:16]


def _parts(value: Any, foreign: Set[str]) -> list[Any]:
    """What may lead to more code, in something that is not code itself."""
    if isinstance(value, dict | tuple | list):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if any(_package(kind) == "triton" for kind in type(value).__mro__):
        return [getattr(value, "fn", None)]
    if _package(type(value)) in foreign:
        return [getattr(value, "__wrapped__", None)] if callable(value) else []
    return [type(value), *getattr(value, "__dict__", {}).values()]


def _package(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]


def _imports(tree: ast.AST, code: Any, foreign: Set[str]) -> dict[str, Any]:
    """The names that import statements inside the code bind."""
    package = getattr(sys.modules.get(code.__module__), "__package__", None)
    names: dict[str, Any] = {"__package__": package}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            source = node.names[0].name if isinstance(node, ast.Import) else "" if node.level else node.module or ""
            if source.partition(".")[0] not in foreign:
                with contextlib.suppress(Exception):  # An optional import may fail.
                    exec(ast.unparse(node), names)
    return {name: value for name, value in names.items() if not name.startswith("__")}


def _parse(code: Any) -> ast.AST | None:
    try:
        if getattr(code, "__name__", "") != "<lambda>":
            return ast.parse(textwrap.dedent(inspect.getsource(code)))
        # A lambda's own lines need not parse alone, so it is looked up in its whole file.
        module = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, TypeError, SyntaxError):
        return None
    line = code.__code__.co_firstlineno
    return ast.Tuple([node for node in ast.walk(module) if isinstance(node, ast.Lambda) and node.lineno == line])


def _scope(code: Any) -> Mapping[str, Any]:
    if inspect.isclass(code):
        return getattr(sys.modules.get(code.__module__), "__dict__", {})
    scope = dict(code.__globals__)
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    local_names = {*code.__code__.co_varnames, *code.__code__.co_cellvars}
    return {name: value for name, value in scope.items() if name not in local_names}


def _serialise(node: Any) -> str:
    """Skips empty fields, which is how the fields that newer Pythons add stay out of the hash."""
    if isinstance(node, list):
        return "[" + ",".join(_serialise(item) for item in node if not _is_prose(item)) + "]"
    if isinstance(node, ast.JoinedStr):
        return "f" + _serialise([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = ((name, value) for name, value in sorted(ast.iter_fields(node)) if name not in _UNHASHED_FIELDS)
    kept = (f"{name}={_serialise(value)}" for name, value in fields if value is not None and value != [])
    return f"{type(node).__name__}({','.join(kept)})"


def _is_prose(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _references(tree: ast.AST, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute) and (value := _evaluate(node, scope)) is not _MISSING:
            yield (node.id if isinstance(node, ast.Name) else node.attr), value


def _evaluate(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id, _MISSING)
    if isinstance(node, ast.Attribute):
        owner = _evaluate(node.value, scope)
        if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] not in _FOREIGN_PACKAGES:
            return getattr(owner, node.attr, _MISSING)
    return _MISSING


def _constant(value: Any, named_as_constant: bool) -> str | None:
    """Text for a constant, else None. Lists and dicts count only under upper-case names: others may be caches."""
    if type(value).__name__ == "constexpr":
        return _constant(value.value, True)
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return ascii(value)
    if type(value).__name__ == "dtype":
        return str(value)
    if isinstance(value, tuple | frozenset) or (named_as_constant and isinstance(value, list | set | dict)):
        parts = [_constant(item, True) for item in (value.items() if isinstance(value, dict) else value)]
        texts = [part for part in parts if part is not None]
        if len(texts) == len(parts):
            return "(" + ",".join(sorted(texts) if isinstance(value, set | frozenset) else texts) + ")"
    return None
