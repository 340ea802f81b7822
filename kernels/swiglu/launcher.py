"""Allocates SwiGLU's results and launches its kernels. Inputs are not empty."""

import torch

from tiletune.compat.sole_launch import capped_launcher_for, sole_launcher_for
from tiletune.core.sizes import ceil_div
from tiletune.core.values import Config
from tiletune.kernels.swiglu.kernel import swiglu_backward, swiglu_forward
from tiletune.kernels.swiglu.precision import FORMAT_NAMES
from tiletune.kernels.swiglu.request import Request

BACKWARD_BLOCK, BACKWARD_WARPS = 1024, 4
# A thread then loads 16 bytes at a time. Uncapped, it would take so many registers that too few loads were under way.
_FP8_BACKWARD_WARPS, _FP8_BACKWARD_REGISTERS = 2, 56


def allocate(request: Request) -> torch.Tensor:
    *leading, width = request.a.shape
    return request.a.new_empty((*leading, width // 2), dtype=request.written)


def launch_swiglu(config: Config, request: Request) -> torch.Tensor:
    a, alpha, limit, written, _, saturate, rows, *scales = request
    out = allocate(request)
    size, block, steps = out.numel(), config["BLOCK"], config["STEPS"]
    formats = FORMAT_NAMES[a.dtype], FORMAT_NAMES[written], saturate and written.itemsize > 1
    sole_launcher_for(a.device)(
        swiglu_forward,
        ceil_div(size, block * steps),
        (_readable(a), _untyped(out), rows, size, None if rows is None else out.shape[-1], alpha, limit, *scales),
        (*formats, _half(request), block, steps, config["num_stages"], "evict_first" if config["STREAM"] else ""),
        config["num_warps"],
        # The checksum must not depend on which operations the compiler fuses for a config.
        fusion=False,
    )
    return out


def launch_backward(request: Request, out_grad: torch.Tensor) -> torch.Tensor:
    a, size = request.a, out_grad.numel()
    a_grad = a.new_empty(a.shape)
    numbers = request.alpha, request.limit, request.input_scale, request.expected_scale
    is_fp8 = a.itemsize == 1
    (capped_launcher_for(a.device, _FP8_BACKWARD_REGISTERS) if is_fp8 else sole_launcher_for(a.device))(
        swiglu_backward,
        ceil_div(size, BACKWARD_BLOCK),
        (_readable(a), _readable(out_grad), _untyped(a_grad), request.rows, size, out_grad.shape[-1], *numbers),
        (FORMAT_NAMES[a.dtype], request.saturate or is_fp8, _half(request), BACKWARD_BLOCK),
        _FP8_BACKWARD_WARPS if is_fp8 else BACKWARD_WARPS,
    )
    return a_grad


def _half(request: Request) -> int | None:
    return request.a.shape[-1] // 2 if request.form == "silu" else None


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and aligned to a pair."""
    tensor = _untyped(tensor)
    if not tensor.is_contiguous() or tensor.data_ptr() % (2 * tensor.itemsize):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _untyped(tensor: torch.Tensor) -> torch.Tensor:
    """Triton refuses an fp8 argument on a GPU that lacks the format."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
