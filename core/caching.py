"""A cached property that survives a fork."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

Value = TypeVar("Value")


class cached(Generic[Value]):
    """Python 3.11's `cached_property` holds a lock, which stays locked in a child that another thread forks."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return cast(Value, self)
        return cast(Value, instance.__dict__.setdefault(self._compute.__name__, self._compute(instance)))
