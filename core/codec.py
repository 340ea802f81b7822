"""Records as JSON. msgspec reads them, and Python's `json` writes them.

msgspec spells floats, accents and times differently, which would change checksums and stored digests.
"""

import dataclasses
import json
from datetime import datetime
from typing import Any

import msgspec


def dumps(value: object) -> bytes:
    """Compact JSON for plain data, dataclasses and times. Raises `ValueError` for NaN and infinity."""
    return _ENCODER.encode(value).encode()


def revive(kind: Any, data: object) -> Any:
    """Builds a value of the annotation `kind` from parsed JSON, as in `revive(list[Job], answer)`.

    Fields that a later release added are ignored. A missing field or a wrong type raises a `ValueError` that says
    where it is.
    """
    return msgspec.convert(data, kind)


def fields_of(record: Any) -> dict[str, Any]:
    """A dataclass's fields by name. It is shallow, and so far quicker than `dataclasses.asdict`."""
    return {name: getattr(record, name) for name in record.__dataclass_fields__}


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"), allow_nan=False, check_circular=False)
