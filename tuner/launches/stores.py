"""Tells from a kernel's source which arguments it only stores to. Where in doubt, it takes one to be read."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

_READING_NOTHING = {"store", "make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous"}


def is_never_read(kernel: Any, argument: str) -> bool:
    """Memory is read only by a call, so none but a few may get the argument, or anything made from it."""
    definition: Any = ast.parse(getattr(kernel, "src", None) or textwrap.dedent(inspect.getsource(kernel.fn))).body[0]
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    bindings = [node for node in nodes if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr)]
    loops = [(node.target, node.iter) for node in nodes if isinstance(node, ast.For | ast.comprehension)]
    flows = [(_targets(node), node.value) for node in bindings] + [([target], source) for target, source in loops]
    pointers, known = {argument}, 0
    while len(pointers) > known:
        known = len(pointers)
        for targets, source in flows:
            if source is not None and not pointers.isdisjoint(_names(source)):
                pointers.update(name for target in targets for name in _names(target))
    calls = (node for node in nodes if isinstance(node, ast.Call) and not pointers.isdisjoint(_names(node)))
    return all(getattr(call.func, "attr", None) in _READING_NOTHING for call in calls)


def _targets(binding: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr) -> list[ast.expr]:
    return binding.targets if isinstance(binding, ast.Assign) else [binding.target]


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
