"""Shapes and configs: flat mappings of JSON scalars."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

Scalar: TypeAlias = bool | int | float | str | None
# Values are scalars. They are typed Any because each kernel knows the type of each of its own names.
Shape: TypeAlias = dict[str, Any]
Config: TypeAlias = dict[str, Any]

LONGEST_TEXT = 200
COMPILER_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)


def canonical(value: object) -> str:
    """JSON text that is equal for equal values, so that it can be a key."""
    return _CANONICAL.encode(value)


def tile_sizes(config: Mapping[str, Any]) -> list[int]:
    """Its values that may be sizes of tiles."""
    return [
        value for name, value in config.items() if type(value) is int and value > 1 and name not in COMPILER_OPTIONS
    ]


def spell(value: Scalar) -> str:
    """A value as it is typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value)


def describe(values: Mapping[str, Scalar]) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in values.items())
