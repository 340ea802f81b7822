"""Hands an operand to Hopper's copy engine (TMA), where the engine can address it."""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tiletune.kernels.blocksparse.tiles import DESCRIPTOR, DESCRIPTOR_OF_TRANSPOSE, POINTER

_ALIGNMENT = 16
# Coordinates are int32, and a tile may reach past the edge.
_LARGEST_SIZE, _LARGEST_STRIDE = 2**30, 2**40


def source_of(tensor: torch.Tensor, height: int, width: int, tma: bool) -> tuple[Any, int]:
    """What a kernel takes for tiles of `tensor`, and its form."""
    if not tma or tensor.data_ptr() % _ALIGNMENT:
        return tensor, POINTER.value
    form, sizes, strides = DESCRIPTOR.value, list(tensor.shape), list(tensor.stride())
    if strides[3] != 1:
        form, height, width = DESCRIPTOR_OF_TRANSPOSE.value, width, height
        sizes[2:], strides[2:] = sizes[:1:-1], strides[:1:-1]
    unit = _ALIGNMENT // tensor.element_size()
    # torch leaves the stride of a single row, head or batch arbitrary.
    outer = [stride if size > 1 else unit for size, stride in zip(sizes, strides[:3], strict=False)]
    if strides[3] != 1 or sizes[3] % unit or max(sizes) > _LARGEST_SIZE:
        return tensor, POINTER.value
    if any(stride % unit or not 0 < stride * tensor.element_size() < _LARGEST_STRIDE for stride in outer):
        return tensor, POINTER.value
    return TensorDescriptor(tensor, sizes, [*outer, 1], [1, 1, height, width]), form
