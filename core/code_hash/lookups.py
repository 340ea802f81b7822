"""Looks attributes and items up without running the program's code, and can tell later whether they have changed."""

import argparse
import collections
import contextlib
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Set
from types import CellType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from tiletune.core.code_hash.uses import Step
from tiletune.core.code_hash.values import CONTAINERS, MAPPINGS, MISSING, full_text, package

_FIELDS = (MemberDescriptorType, type(vars(collections.namedtuple("_", "field"))["field"]))


class Watch:
    """Values that were read, and how to read each again."""

    def __init__(self) -> None:
        self._keys: set[Hashable] = set()
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []

    def add(self, key: Hashable, read: Callable[[], Any]) -> Any:
        value = read()
        if key not in self._keys:
            self._keys.add(key)
            self._readers.append(read)
            self._values.append(value)
        return value

    def entry(self, mapping: Any, key: Any, owner: Any = None) -> Any:
        get = functools.partial(dict.get, mapping) if isinstance(mapping, dict) else mapping.get
        return self.add((id(mapping if owner is None else owner), key), functools.partial(get, key, MISSING))

    def attribute(self, owner: Any, name: str) -> Any:
        return self.add((id(owner), Step(name)), functools.partial(getattr, owner, name, MISSING))

    def contents(self, constant: Any) -> None:
        """Watches a constant that can be changed in place."""
        if isinstance(constant, CONTAINERS) and not _is_frozen(constant):
            self.add(id(constant), functools.partial(operator.eq, constant, _copy(constant)))

    def has_changed(self) -> bool:
        if all(map(operator.is_, map(operator.call, self._readers), self._values)):
            return False
        return not all(map(_is_same, map(operator.call, self._readers), self._values))


def namespace_of(owner: Any) -> Any:
    """A module and its functions' globals are one place."""
    return vars(owner) if isinstance(owner, ModuleType) else owner


def is_transparent(value: Any, foreign: Set[str]) -> bool:
    """Whether its attributes are the program's own, unlike those of a tensor, a logger or a lock."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] not in foreign
    if isinstance(value, type) or inspect.isfunction(value):
        return package(value) not in foreign
    return isinstance(value, SimpleNamespace | argparse.Namespace) or package(type(value)) not in foreign


def look_up(value: Any, step: Step, watch: Watch, foreign: Set[str]) -> tuple[Any, Any]:
    """Where the attribute or item is kept, and what is kept there: a method is not bound, nor a property read."""
    if step.is_item:
        if isinstance(value, MAPPINGS):
            return value, watch.entry(value, step.key)
        if isinstance(value, tuple | list | collections.deque) and isinstance(step.key, int):
            return value, watch.add((id(value), step), functools.partial(_element, value, step.key))
        return value, MISSING
    if isinstance(value, CellType):
        return value, watch.add(id(value), functools.partial(_content, value))
    if isinstance(value, ModuleType):
        return vars(value), watch.entry(vars(value), step.key)
    if isinstance(value, enum.EnumType) and step.key in value.__members__:
        return value, value[step.key]
    classes = [kind for kind in classes_of(value) if package(kind) not in foreign]
    kind = next((kind for kind in classes if step.key in vars(kind)), None)
    declared = MISSING if kind is None else vars(kind)[step.key]
    if not isinstance(value, type):
        if isinstance(declared, _FIELDS):
            return value, watch.attribute(value, step.key)
        # A cached property's value is there only after its first use, so its code stands for it.
        is_computed = hasattr(type(declared), "__set__") or isinstance(declared, functools.cached_property)
        if not is_computed and (own := watch.entry(own_attributes(value), step.key, value)) is not MISSING:
            return value, own
    for each in classes:
        if (found := watch.entry(vars(each), step.key, each)) is not MISSING:
            return each, found
    return value, MISSING


def look_up_computed(value: Any, step: Step, watch: Watch) -> Any:
    """For a module or object with `__getattr__`, such as a dict whose keys are attributes."""
    if any("__getattr__" in vars(each) for each in ([value] if isinstance(value, ModuleType) else type(value).__mro__)):
        with contextlib.suppress(Exception):
            found = getattr(value, step.key)
            if full_text(found) is not None:
                watch.attribute(value, step.key)
            return found
    return MISSING


def classes_of(value: Any) -> tuple[type, ...]:
    """A Triton aggregate is followed by the class that it was made of, as the interpreter drops its jit methods."""
    kind = value if isinstance(value, type) else type(value)
    if is_aggregate(kind) and (written := inspect.getclosurevars(kind.__setattr__).nonlocals.get("cls")):
        return kind, *written.__mro__
    return kind.__mro__


def is_aggregate(kind: type) -> bool:
    return "__triton_aggregate__" in vars(kind)


def own_attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def attribute_names(value: Any, foreign: Set[str]) -> list[str]:
    own = [] if isinstance(value, type) else own_attributes(value)
    declared = [name for kind in classes_of(value) if package(kind) not in foreign for name in vars(kind)]
    return sorted({name for name in (*own, *declared) if isinstance(name, str) and not name.startswith("__")})


def _element(sequence: Any, index: int) -> Any:
    return sequence[index] if -len(sequence) <= index < len(sequence) else MISSING


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return MISSING


def _is_frozen(value: Any) -> bool:
    return not isinstance(value, CONTAINERS) or (isinstance(value, tuple | frozenset) and all(map(_is_frozen, value)))


def _copy(value: Any) -> Any:
    if _is_frozen(value):
        return value
    if isinstance(value, MAPPINGS):
        return {key: _copy(item) for key, item in value.items()}
    return next(kind for kind in (tuple, list, set, collections.deque) if isinstance(value, kind))(map(_copy, value))


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (_is_frozen(now) and (text := full_text(now)) is not None and text == full_text(before))
