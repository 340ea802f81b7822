"""Hands an operand to Hopper's copy engine (TMA), where the engine can address it."""

from collections.abc import Sequence
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tiletune.compat.direct_launch import HOPPER, launcher_for
from tiletune.compat.environment import interpreting
from tiletune.kernels.shared.tile_io import DESCRIPTOR, DESCRIPTOR_OF_TRANSPOSE, POINTER

_ALIGNMENT = 16
# Coordinates are int32, and a tile may reach past the edge.
LARGEST_SIZE, _LARGEST_STRIDE = 2**30, 2**40


def has_tma(device: torch.device) -> bool:
    return launcher_for(device).arch >= HOPPER.value or interpreting()


def bind_context(tensor: torch.Tensor) -> None:
    """Making a descriptor needs a context, which a new thread gets with its first call to CUDA."""
    if tensor.is_cuda:
        torch.cuda.is_current_stream_capturing()


def source_of(tensor: torch.Tensor, height: int, width: int, tma: bool) -> tuple[Any, int]:
    """What a kernel takes for tiles of `tensor`, and its form."""
    if not tma:
        return tensor, POINTER.value
    form, sizes, strides = DESCRIPTOR.value, list(tensor.shape), list(tensor.stride())
    if strides[3] != 1:
        form, height, width = DESCRIPTOR_OF_TRANSPOSE.value, width, height
        sizes[2:], strides[2:] = sizes[:1:-1], strides[:1:-1]
    if outer := outer_strides(tensor, sizes, strides):
        return TensorDescriptor(tensor, sizes, [*outer, 1], [1, 1, height, width]), form
    return tensor, POINTER.value


def outer_strides(tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The first three of a view's four, if the engine can address it."""
    unit = _ALIGNMENT // tensor.element_size()
    if tensor.data_ptr() % _ALIGNMENT or strides[3] != 1 or sizes[3] % unit or max(sizes) > LARGEST_SIZE:
        return None
    # torch leaves the stride of a single row, head or batch arbitrary.
    outer = [stride if size > 1 else unit for size, stride in zip(sizes, strides[:3], strict=False)]
    if any(stride % unit or not 0 < stride * tensor.element_size() < _LARGEST_STRIDE for stride in outer):
        return None
    return outer
