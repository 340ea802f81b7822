"""Tells from a kernel's source what it does with an argument's memory. Where in doubt, it reads and writes."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

READS, WRITES = "reads", "writes"

_POINTER_CALLS = {"make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous", "to", "cast"}
_DEEPEST_CALL = 8


def is_never_read(kernel: Any, argument: str) -> bool:
    return READS not in accesses(kernel, argument)


def accesses(kernel: Any, argument: str, depth: int = 0) -> set[str]:
    """Memory is reached only by a call, so those count that get the argument, or anything made from it."""
    nodes = _nodes(getattr(kernel, "src", None) or kernel.fn)
    pointers = _made_from(argument, nodes)

    def is_pointer(node: ast.AST) -> bool:
        return not pointers.isdisjoint(_names(node))

    found: set[str] = set()
    for call in (
        node for node in nodes if isinstance(node, ast.Call) and any(map(is_pointer, ast.iter_child_nodes(node)))
    ):
        name, callee = getattr(call.func, "attr", None), _callee(kernel, call.func)
        if name == "load":
            found.add(READS)
        elif name == "store":
            found.add(WRITES)
        elif callee is not None and depth < _DEEPEST_CALL and not any(isinstance(a, ast.Starred) for a in call.args):
            passed = [*zip(inspect.signature(callee.fn).parameters, call.args, strict=False)]
            for parameter, value in passed + [(each.arg or "", each.value) for each in call.keywords]:
                found |= accesses(callee, parameter, depth + 1) if is_pointer(value) else set()
        elif name not in _POINTER_CALLS:
            found |= {READS, WRITES}
    return found


@functools.lru_cache(256)
def _nodes(source: Any) -> list[ast.AST]:
    """`source` is the text of a function, or the function."""
    definition: Any = ast.parse(source if isinstance(source, str) else textwrap.dedent(inspect.getsource(source))).body[
        0
    ]
    return [node for statement in definition.body for node in ast.walk(statement)]


def _made_from(argument: str, nodes: list[ast.AST]) -> set[str]:
    bindings = [node for node in nodes if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr)]
    loops = [(node.target, node.iter) for node in nodes if isinstance(node, ast.For | ast.comprehension)]
    flows = [(_targets(node), node.value) for node in bindings] + [([target], source) for target, source in loops]
    pointers, known = {argument}, 0
    while len(pointers) > known:
        known = len(pointers)
        for targets, source in flows:
            if source is not None and not pointers.isdisjoint(_names(source)):
                pointers.update(name for target in targets for name in _names(target))
    return pointers


def _callee(kernel: Any, node: ast.expr) -> Any:
    """The user's `triton.jit` function that is called by this name, if it is one."""
    found = None
    if isinstance(node, ast.Name) and node.id not in kernel.fn.__code__.co_varnames:
        found = kernel.fn.__globals__.get(node.id)
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        found = getattr(kernel.fn.__globals__.get(node.value.id), node.attr, None)
    function = getattr(found, "fn", None)
    return found if inspect.isfunction(function) and not function.__module__.startswith("triton.") else None


def _targets(binding: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr) -> list[ast.expr]:
    return binding.targets if isinstance(binding, ast.Assign) else [binding.target]


def _names(node: ast.AST) -> Iterator[str]:
    """Neither a pointer's type nor what is loaded through it leads to its memory."""
    is_load = isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "load"
    if isinstance(node, ast.Name):
        yield node.id
    elif not is_load and not (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
