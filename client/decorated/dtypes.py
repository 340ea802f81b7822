"""The two axes that fix the dtype of every tensor of a launch."""

from collections.abc import Iterator, Mapping
from typing import Any

from tiletune.client.decorated.space import shortened
from tiletune.core.axes import Axis

DTYPE = Axis("dtype", "dtype")
OTHER_DTYPES = Axis("dtypes", "text", default="same")
_FLOATING = ("float", "bfloat", "fp", "bf")


def dtype_axes(arguments: Mapping[str, Any]) -> dict[str, str]:
    """`dtype` is the first floating one. `dtypes` lists the arguments that have another, or are None."""
    found = {path: DTYPE.parse(str(dtype)) for name, each in arguments.items() for path, dtype in _dtypes(name, each)}
    present = [dtype for dtype in found.values() if dtype != "none"]
    first = next((dtype for dtype in present if dtype.startswith(_FLOATING)), present[0] if present else "none")
    others = "/".join(f"{path}:{dtype}" for path, dtype in found.items() if dtype != first)
    return {DTYPE.name: first, OTHER_DTYPES.name: shortened(others or "same")}


def nested_dtypes(value: Any) -> tuple[Any, ...]:
    """Differs for values that `dtype_axes` tells apart."""
    return tuple(_dtypes("", value))


def is_nested(value: Any) -> bool:
    return isinstance(value, tuple | list) or hasattr(value, "block_shape")


def _dtypes(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if value is None:
        yield path, None
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _dtypes(f"{path}.{index}", item)
    elif hasattr(value, "block_shape"):  # A TMA descriptor.
        yield path, value.base.dtype
    elif hasattr(value, "data_ptr"):
        yield path, value.dtype
