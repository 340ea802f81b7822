"""What code reads and assigns, and the rules by which a read counts towards its hash."""

import ast
import functools
import inspect
from dataclasses import dataclass, field
from types import CellType, ModuleType
from typing import Any, Literal, NamedTuple

from tiletune.core.code_hash import values
from tiletune.core.code_hash.lookups import (
    classes_of,
    namespace_of,
)
from tiletune.core.code_hash.sources import first_value
from tiletune.core.code_hash.uses import ANY_ITEM, Step
from tiletune.core.code_hash.values import CONTAINERS, MAPPINGS

Way = Literal["name", "default", "argument", "held", "element"]
"""By a global or enclosed name, as a default or a partial's argument, from an object, or by a loop over a container."""


class Read(NamedTuple):
    owner: Any
    step: Step
    value: Any
    way: Way
    text: str | None
    """A constant's, or the name of a function whose code is not followed."""
    counts: bool
    """False for state, and for what may be a cache."""


@dataclass
class State:
    """What the code assigns. `kept` holds the owners, so that their ids are not used again."""

    places: set[tuple[int, Step]] = field(default_factory=set)
    kept: dict[int, Any] = field(default_factory=dict)

    def add(self, owner: Any, step: Step) -> None:
        self.kept[id(owner := namespace_of(owner))] = owner
        self.places.add((id(owner), step))

    def has(self, owner: Any, step: Step) -> bool:
        place = id(namespace_of(owner))
        return (place, step) in self.places or (step.is_item and (place, ANY_ITEM) in self.places)

    def is_changed(self, value: Any, depth: int = 4) -> bool:
        """Whether it is a container that the code changes, or holds one."""
        if not (self.places and depth and isinstance(value, CONTAINERS)):
            return False
        items = value.values() if isinstance(value, MAPPINGS) else value
        return id(value) in self.kept or any(self.is_changed(item, depth - 1) for item in list(items))


def function_in(member: Any) -> Any:
    """The function behind a method or property, else None."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property | functools.partialmethod):
        return member.func
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    is_wrapper = callable(member) and hasattr(type(member), "__get__") and hasattr(member, "__wrapped__")
    return member if inspect.isfunction(member) or values.is_jit(member) or is_wrapper else None


def takes_whole(value: Any, step: Step) -> bool:
    """Whether, past this step, code may have any part of the value, or call it."""
    if isinstance(value, CONTAINERS) and step.is_item:
        return step.key is ...
    if isinstance(value, ModuleType):
        return False
    if step.is_item or step.key is ...:
        return True
    own = [kind for kind in classes_of(value) if step.key in vars(kind)]
    return (values.is_of_triton(value) and callable(value)) or (
        bool(own) and values.package(own[0]) in values.FOREIGN_PACKAGES
    )


def is_table(owner: Any, step: Step, container: Any) -> bool:
    """A module's list or dict with a lower-case name may be a cache, unless the module defines it with contents."""
    if isinstance(container, tuple | frozenset) or isinstance(owner, CellType) or str(step.key).isupper():
        return True
    if step.is_item or not isinstance(owner, dict):
        return True
    first = first_value(owner, step.key)
    if isinstance(first, ast.Dict | ast.List):
        return bool(first.keys if isinstance(first, ast.Dict) else first.elts)
    return first is not None
