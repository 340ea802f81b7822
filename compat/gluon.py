"""Gluon, Triton's experimental language, under names that hold from Triton 3.6 to 3.9.

Import it only where `has_warp_groups` holds: a later Triton may have moved any of this.
"""

from typing import Any

import triton
from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "TensorDescriptor", "constexpr_function", "copy_async", "gl", "hopper", "jit", "joined",
    "overlaps_products_from_registers", "reinterpret", "tma_load", "tma_store",
]  # fmt: skip


def overlaps_products_from_registers() -> bool:
    """Later Tritons copy such an operand before each product, and ptxas then runs the products one at a time."""
    return bool(triton.__version__.startswith("3.6."))


def _first_of(owner: Any, *names: str) -> Any:
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


@builtin
def tma_load(source: Any, corner: Any, barrier: Any, tile: Any, _semantic: Any = None) -> None:
    _first_of(hopper.tma, "async_load", "async_copy_global_to_shared")(
        source, corner, barrier, tile, _semantic=_semantic
    )


@builtin
def tma_store(target: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
    _first_of(hopper.tma, "async_store", "async_copy_shared_to_global")(target, corner, tile, _semantic=_semantic)


@builtin
def copy_async(tile: Any, pointers: Any, mask: Any, cache: Any, _semantic: Any = None) -> None:
    copy = _first_of(hopper.async_copy, "async_load", "async_copy_global_to_shared")
    copy(tile, pointers, mask, cache_modifier=cache, _semantic=_semantic)


@builtin
def reinterpret(memory: Any, shape: Any, _semantic: Any = None) -> Any:
    return _first_of(memory, "reinterpret", "_reinterpret")(memory.dtype, shape, memory.layout, _semantic=_semantic)


@builtin
def joined(tiles: Any, count: Any, side_by_side: Any, _semantic: Any = None) -> Any:
    """Takes so many tiles with rows of 128 bytes as one. Shared memory holds a wider tile as such panels, in order."""
    (number, height, width), count = tiles.shape, int(count)
    sides = [height, count * width] if side_by_side else [count * height, width]
    return reinterpret(tiles, [number // count, *sides], _semantic=_semantic)
