"""The two axes that fix the dtype of every tensor of a launch, and the code of every function that it is given."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tiletune.client.autotuning.functions import digest_of, functions_in, is_function
from tiletune.client.autotuning.space import shortened
from tiletune.core.axes import Axis

DTYPE = Axis("dtype", "dtype")
OTHER_DTYPES = Axis("dtypes", "text", default="same")
_FLOATING = ("float", "bfloat", "fp", "bf")


def dtype_axes(arguments: Mapping[str, Any], variables: Collection[str]) -> dict[str, str]:
    """`dtype` is the first floating one. `dtypes` lists the arguments that have another, or are None or a function."""
    passed = (each for name in variables if name in arguments for each in _dtypes(name, arguments[name]))
    found = {path: DTYPE.parse(str(dtype)) for path, dtype in passed}
    present = [dtype for dtype in found.values() if dtype != "none"]
    first = next((dtype for dtype in present if dtype.startswith(_FLOATING)), present[0] if present else "none")
    found |= {path: digest_of(each) for name in sorted(arguments) for path, each in functions_in(name, arguments[name])}
    others = "/".join(f"{path}:{dtype}" for path, dtype in found.items() if dtype != first)
    return {DTYPE.name: first, OTHER_DTYPES.name: shortened(others or "same")}


def nested_dtypes(value: Any) -> tuple[Any, ...]:
    """Differs for values that `dtype_axes` tells apart."""
    return tuple(_dtypes("", value, with_functions=True))


def is_nested(value: Any) -> bool:
    return isinstance(value, tuple | list) or hasattr(value, "block_shape") or is_function(value)


def _dtypes(path: str, value: Any, with_functions: bool = False) -> Iterator[tuple[str, Any]]:
    if value is None:
        yield path, None
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _dtypes(f"{path}.{index}", item, with_functions)
    elif hasattr(value, "block_shape"):  # A TMA descriptor.
        yield path, value.base.dtype
    elif hasattr(value, "data_ptr"):
        yield path, value.dtype
    elif with_functions and type(value) is not int:
        yield from functions_in(path, value)
