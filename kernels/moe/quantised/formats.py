"""How checkpoints hold quantised weights and their scales, and the checks of both."""

import torch

from tiletune.core.sizes import ceil_div
from tiletune.core.spaces.moe_tilings import FP8_BLOCKS, MXFP4_BLOCK
from tiletune.kernels.shared.arguments import check_same_device

LARGEST_FP8 = 448.0
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_PACKED = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_BLOCK_BYTES = MXFP4_BLOCK // 2


def checked_weights(name: str, stored: torch.Tensor, weights: str, device: torch.device) -> torch.Tensor:
    """A view [experts, rows, bytes]."""
    _check_tensor(name, stored, (torch.float8_e4m3fn,) if weights == "fp8_block" else _PACKED, weights, device)
    if weights == "mxfp4" and stored.ndim == 4 and stored.shape[3] == _BLOCK_BYTES:
        if stored.stride(3) != 1 or (stored.shape[2] > 1 and stored.stride(2) != _BLOCK_BYTES):
            raise ValueError(f"the rows of {name} must be contiguous, as checkpoints hold {weights} weights")
        stored = stored.flatten(2)
    if weights == "mxfp4" and (stored.ndim != 3 or stored.shape[2] % _BLOCK_BYTES):
        raise ValueError(
            f"{name} must be [experts, rows, columns / 32, 16] for mxfp4, or have those last two sizes joined, "
            f"not {list(stored.shape)}"
        )
    if stored.ndim == 3 and stored.shape[2] > 1 and stored.stride(2) != 1:
        raise ValueError(f"the rows of {name} must be contiguous, as checkpoints hold {weights} weights")
    # They are read as 32-bit words.
    if weights == "mxfp4" and (stored.stride(0) % 4 or stored.stride(1) % 4):
        raise ValueError(f"each row of {name} must begin on a multiple of 4 bytes")
    return stored


def as_read(stored: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views in the dtypes that the kernels take: MXFP4 codes as 32-bit words, and exponents as bytes."""
    return (
        stored.view(torch.uint8).view(torch.int32) if stored.dtype in _PACKED else stored,
        scales.view(torch.uint8) if scales.dtype in EXPONENTS else scales,
    )


def scale_shapes(sizes: tuple[int, int, int], halves: int, interleaved: bool, block: int) -> list[tuple[int, int, int]]:
    """Of both fp8 weights. `sizes` is the experts, hidden size and width. Each half of w1 has blocks of its own."""
    experts, hidden, width = sizes
    rows = ceil_div(halves * width, block) if interleaved else halves * ceil_div(width, block)
    return [(experts, rows, ceil_div(hidden, block)), (experts, ceil_div(hidden, block), ceil_div(width, block))]


def checked_block(
    scales: tuple[torch.Tensor | None, torch.Tensor | None],
    weights: str,
    sizes: tuple[int, int, int],
    halves: int,
    interleaved: bool,
    device: torch.device,
) -> int:
    """The number of columns that share a scale, which the scales' shapes tell."""
    experts, hidden, width = sizes
    found = []
    for name, scale in zip(("w1_scale", "w2_scale"), scales, strict=True):
        if scale is None:
            raise ValueError(f"{weights} weights need {name}")
        _check_tensor(name, scale, EXPONENTS if weights == "mxfp4" else (torch.float32, *EXPONENTS), weights, device)
        found.append(tuple(scale.shape))
    if weights == "mxfp4":
        shapes = [(experts, halves * width, hidden // MXFP4_BLOCK), (experts, hidden, width // MXFP4_BLOCK)]
        expected = {MXFP4_BLOCK: shapes}
    else:
        expected = {block: scale_shapes(sizes, halves, interleaved, block) for block in FP8_BLOCKS}
    for block, shapes in expected.items():
        if found == shapes:
            return block
    first, second = next(iter(expected.values()))
    others = "" if weights == "mxfp4" else ", or those for blocks of 64 or 32"
    raise ValueError(
        f"w1_scale and w2_scale of these {weights} weights must have the shapes {list(first)} and {list(second)}"
        f"{others}, not {list(found[0])} and {list(found[1])}"
    )


def _check_tensor(
    name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], weights: str, device: torch.device
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}; for {weights} use {' or '.join(map(str, dtypes))}")
    check_same_device(name, tensor, device)
