"""Lists what a function reads, writes and calls, as paths such as `settings.sizes["small"]`. It looks nothing up."""

import ast
import dis
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_MUTATORS = frozenset(
    "add append appendleft clear discard extend insert move_to_end pop popitem popleft remove setdefault update"  # noqa: SIM905
    " __setitem__".split()
)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Step(NamedTuple):
    key: Any
    """`...` if it is not known before the code runs."""
    is_item: bool = False

    def __str__(self) -> str:
        return f"[{self.key!a}]" if self.is_item else f".{self.key}"


ANY_ITEM, ANY_ATTRIBUTE = Step(..., True), Step(...)


class Path(NamedTuple):
    root: str | None
    """A parameter, or a name from outside the function. None for any other value."""
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Path":
        return Path(self.root, (*self.steps, step))


@dataclass
class Uses:
    reads: list[Path] = field(default_factory=list)
    writes: list[Path] = field(default_factory=list)
    calls: list[tuple[Path, dict[int | str, Path]]] = field(default_factory=list)
    imports: list[ast.Import | ast.ImportFrom] = field(default_factory=list)
    parameters: Set[str] = frozenset()
    identities: list[tuple[Path, Path]] = field(default_factory=list)
    """The sides of each `is`, unless one is a literal such as None."""


def uses_in_source(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Uses:
    """Covers the body. Decorators, annotations and defaults were evaluated when the function was defined."""
    return _Reader(function).uses


def uses_in_bytecode(code: CodeType) -> Uses:
    """A rougher answer, for a function with no source: it follows attributes, and takes any string for a key."""
    count = code.co_argcount + code.co_kwonlyargcount
    uses = Uses(parameters=frozenset(code.co_varnames[:count]))
    for each in _nested(code):
        outer = {*code.co_freevars, *(uses.parameters if each is code else uses.parameters & {*each.co_freevars})}
        paths = [Path(None)]
        for instruction in dis.get_instructions(each):
            name, value = instruction.opname, instruction.argval
            if name in ("LOAD_ATTR", "LOAD_METHOD"):
                uses.writes += [paths[-1].then(ANY_ITEM)] if value in _MUTATORS else []
                paths[-1] = paths[-1].then(Step(value))
            elif name == "STORE_ATTR":  # `+=` leaves no trace of whose attribute it sets.
                uses.writes += [
                    path._replace(steps=(*path.steps[:end], Step(value))) for path, end in _to(paths, value)
                ]
                uses.writes.append(paths[-1].then(Step(value)))
            elif name == "STORE_GLOBAL" or (name == "STORE_DEREF" and value in outer):
                uses.writes.append(Path(value))
            elif name == "STORE_SUBSCR":
                uses.writes += [path.then(ANY_ITEM) for path in paths[-2:-1]]
            elif name == "IS_OP":
                uses.identities.append((Path(None), Path(None)))
            elif name.startswith("LOAD_") and instruction.opcode in dis.hasconst:
                uses.reads += [Path(None, (Step(value, True),))] if isinstance(value, str | int) else []
                paths.append(Path(None))
            elif name.startswith("LOAD_"):
                for one in value if isinstance(value, tuple) else [value]:
                    paths.append(Path(one if name == "LOAD_GLOBAL" or one in outer else None))
        uses.reads += paths
    return uses


def _to(paths: list[Path], attribute: str) -> list[tuple[Path, int]]:
    return [(path, path.steps.index(Step(attribute))) for path in paths if Step(attribute) in path.steps]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _parameters(arguments: ast.arguments) -> list[str]:
    listed = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [each.arg for each in listed if each is not None]


def _body(function: Any) -> list[ast.AST]:
    return function.body if isinstance(function.body, list) else [function.body]


def _assigned(function: Any) -> set[str]:
    """The function's own variables."""
    names, shared, waiting = set[str](), set[str](), [*_body(function)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            shared.update(node.names)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
            waiting += ast.iter_child_nodes(node)
    return names - shared


def _step(key: ast.expr, is_item: bool) -> Step:
    try:
        hash(value := ast.literal_eval(key))
    except (ValueError, TypeError):
        return Step(..., is_item)
    return Step(value, is_item)


class _Reader:
    def __init__(self, function: Any) -> None:
        parameters = _parameters(function.args)
        self.uses = Uses(parameters=frozenset(parameters))
        self._self = next(iter(parameters), None)
        self._aliases: dict[str, Path] = {}
        hidden = _assigned(function) - {*parameters}
        for node in _body(function):
            self._visit(node, hidden)
        if getattr(function, "name", None) in CONSTRUCTORS:  # What it sets is what the object was made with.
            self.uses.writes = [path for path in self.uses.writes if path.root != self._self]

    def _visit(self, node: ast.AST, hidden: Set[str]) -> None:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._write(node, hidden)
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            self.uses.reads.append(self._path(node, hidden))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.uses.imports.append(node)
        elif isinstance(node, _FUNCTIONS):
            for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
                self._visit(default, hidden)
            inner = {*hidden, *_assigned(node), *_parameters(node.args)}
            for child in _body(node):
                self._visit(child, inner)
        elif isinstance(node, ast.Compare) and any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            sides = [node.left, *node.comparators]
            paths = [self._path(side, hidden) for side in sides]
            self.uses.reads += paths
            if len(sides) > 2:
                self.uses.identities.append((Path(None), Path(None)))
            elif not any(isinstance(side, ast.Constant) and isinstance(side.value, bool | None) for side in sides):
                self.uses.identities.append((paths[0], paths[1]))
        elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name) and target.id in hidden:
            self.uses.reads.append(path := self._path(node.value, hidden))
            if path.root is not None:
                self._aliases[target.id] = path
            for other in node.targets[1:]:
                self._visit(other, hidden)
        else:
            if isinstance(node, _COMPREHENSIONS):
                targets = (each for loop in node.generators for each in ast.walk(loop.target))
                hidden = {*hidden, *(each.id for each in targets if isinstance(each, ast.Name))}
            for child in ast.iter_child_nodes(node):
                if child is not getattr(node, "annotation", None):
                    self._visit(child, hidden)

    def _write(self, node: ast.expr, hidden: Set[str], *more: Step) -> None:
        path, base = self._path(node, hidden), node
        while isinstance(base, ast.Attribute | ast.Subscript):
            base = base.value
        steps = (*path.steps, *more)
        if steps and isinstance(base, ast.Name) and (alias := self._aliases.get(base.id)):
            self.uses.writes.append(Path(alias.root, (*alias.steps, *steps)))
        if steps or path.root not in (None, *self.uses.parameters):
            self.uses.writes.append(Path(path.root, steps))

    def _path(self, node: ast.expr, hidden: Set[str]) -> Path:
        """Also visits the parts of the expression that are not on the path."""
        if isinstance(node, ast.Name):
            return Path(None if node.id in hidden else node.id)
        if isinstance(node, ast.Attribute):
            return self._path(node.value, hidden).then(ANY_ATTRIBUTE if node.attr == "__dict__" else Step(node.attr))
        if isinstance(node, ast.Subscript):
            self._visit(node.slice, hidden)
            return _item(self._path(node.value, hidden), _step(node.slice, True))
        if isinstance(node, ast.Call):
            return self._call(node, hidden)
        self._visit(node, hidden)
        return Path(None)

    def _call(self, node: ast.Call, hidden: Set[str]) -> Path:
        name, given = getattr(node.func, "id", None) or getattr(node.func, "attr", None), node.args
        if name == "super" and isinstance(node.func, ast.Name):
            return Path(self._self)
        if name in ("vars", "asdict", "astuple") and len(given) == 1:
            return self._path(given[0], hidden).then(ANY_ATTRIBUTE)
        if name in ("getattr", "hasattr") and len(given) > 1:
            for argument in given[1:]:
                self._visit(argument, hidden)
            return self._path(given[0], hidden).then(_step(given[1], False))
        if name == "get" and isinstance(node.func, ast.Attribute) and given:
            for part in (*given, *node.keywords):
                self._visit(part, hidden)
            return _item(self._path(node.func.value, hidden), _step(given[0], True))
        if name in ("setattr", "__setattr__") and len(given) == 3:
            self._write(given[0], hidden, _step(given[1], False))
        elif name in _MUTATORS and isinstance(node.func, ast.Attribute):
            self._write(node.func.value, hidden, ANY_ITEM)
        arguments: dict[int | str, Path] = {index: self._path(each, hidden) for index, each in enumerate(given)}
        for index, keyword in enumerate(node.keywords):
            arguments[keyword.arg or f"**{index}"] = self._path(keyword.value, hidden)
        self.uses.reads += [callee := self._path(node.func, hidden), *arguments.values()]
        if callee.root is not None and (known := {at: path for at, path in arguments.items() if path.root}):
            self.uses.calls.append((callee, known))
        return Path(None)


def _item(path: Path, step: Step) -> Path:
    """An item of `vars(x)` is an attribute of `x`."""
    return (
        Path(path.root, (*path.steps[:-1], Step(step.key))) if path.steps[-1:] == (ANY_ATTRIBUTE,) else path.then(step)
    )
