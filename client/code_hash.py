"""Hashes a function together with what it calls and the constants it reads.

Comments, docstrings, formatting and line numbers are left out, and the result is the same on every Python version
and in Triton's interpreter.
"""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

_FOREIGN_PACKAGES = sys.stdlib_module_names | {"torch", "triton", "numpy"}
_UNHASHED_FIELDS = frozenset({"ctx", "kind", "type_comment", "returns"})
_MISSING = object()


def code_hash(*roots: Any) -> str:
    """Follows Triton functions everywhere, and Python functions and classes within the roots' own packages."""
    packages = {_package(_unwrap(root)) for root in roots}
    digest = hashlib.sha256()
    waiting, seen = list(roots), set()
    while waiting:
        code = _unwrap(waiting.pop(0))
        if id(code) in seen:
            continue
        seen.add(id(code))
        tree = _parse(code)
        if tree is None:
            digest.update(getattr(code, "__qualname__", type(code).__qualname__).encode())
            continue
        digest.update(_serialise(tree).encode())
        for name, value in _references(tree, _scope(code)):
            if (constant := _constant(value, name.isupper())) is not None:
                digest.update(f"{name}={constant}".encode())
            elif _is_followed(value, packages):
                waiting.append(value)
            elif isinstance(value, dict | tuple | list) and name.isupper():
                entries = value.values() if isinstance(value, dict) else value
                waiting.extend(entry for entry in entries if _is_followed(entry, packages))
    return digest.hexdigest()[:16]


def _unwrap(value: Any) -> Any:
    """The Python function inside Triton's wrappers, decorators and partial applications."""
    for attribute in ("fn", "__wrapped__", "func", "__func__"):
        if not inspect.isclass(value) and callable(inner := getattr(value, attribute, None)):
            return _unwrap(inner)
    return value


def _package(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]


def _is_followed(value: Any, packages: set[str]) -> bool:
    if isinstance(value, ModuleType) or _package(type(value)) == "torch":
        return False
    code = _unwrap(value)
    if not (inspect.isfunction(code) or inspect.isclass(code)):
        return False
    is_triton_function = _package(type(value)) == "triton"
    return _package(code) in packages or (is_triton_function and _package(code) not in _FOREIGN_PACKAGES)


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
        return vars(sys.modules[code.__module__])
    scope = {**code.__globals__, **inspect.getclosurevars(code).nonlocals}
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
