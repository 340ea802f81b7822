"""One test kernel takes a tuple with a tensor per dtype, so that a GPU compiles it once."""

import torch
import triton
import triton.language as tl

NAN, INF = float("nan"), float("inf")


def launch(kernel, device, *arguments, programs=1, **options):
    """Runs the kernel on copies of CPU tensors, and copies them back."""
    pairs = []

    def moved(argument):
        if isinstance(argument, list):
            return tuple(map(moved, argument))
        if isinstance(argument, torch.Tensor):
            pairs.append((argument, argument.to(device)))
            return pairs[-1][1]
        return argument

    kernel[(programs,)](*map(moved, arguments), **options)
    for original, copy in pairs:
        original.copy_(copy)


def outputs_like(tensors, *shape):
    return [torch.full(shape, 99).to(tensor.dtype) for tensor in tensors]


def corners(dtype):
    """Eight values."""
    if dtype.is_floating_point:
        return torch.tensor([NAN, -INF, -1.5, -0.0, 0.0, 1.5, torch.finfo(dtype).max, INF], dtype=dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor(
        [low, -7, -2, -1, 0, 2, 7, high] if low else [0, 1, 2, 7, high // 2, high // 2 + 1, high - 1, high], dtype=dtype
    )


def bits(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def pick(tensor, places):
    """torch cannot index its wider unsigned types."""
    return bits(tensor)[places].view(tensor.dtype)


def as_numpy(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


@triton.jit
def tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
