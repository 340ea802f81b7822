"""Records as JSON, for the processes that talk to the service."""

import dataclasses
import functools
import json
import types
import typing
from datetime import datetime
from enum import Enum
from typing import Any


def dumps(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def fields_of(record: Any) -> dict[str, Any]:
    """Shallow, and so far quicker than `dataclasses.asdict`."""
    return {name: getattr(record, name) for name in record.__dataclass_fields__}


def revive(kind: Any, data: Any) -> Any:
    """Builds a value of the annotation `kind` from parsed JSON. Fields that a later release added are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType and type(None) in arguments:
        return None if data is None else revive(arguments[0], data)
    if origin in (list, tuple):
        return origin(revive(arguments[0], item) for item in data)
    if origin is dict:
        return {name: revive(arguments[1], item) for name, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: revive(field, data[name]) for name, field in _fields(kind).items() if name in data})
    if kind is datetime:
        return datetime.fromisoformat(data)
    return kind(data) if isinstance(kind, type) and issubclass(kind, Enum) else data


_fields = functools.cache(typing.get_type_hints)


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"), allow_nan=False, check_circular=False)
