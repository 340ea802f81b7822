"""A kernel that only the backward pass launches. Its workload, like a recorded program, has to run that pass."""

from typing import Any

import torch
import triton
import triton.language as tl

from tiletune.client import autotune


@autotune(configs={"BLOCK": [128, 512, 2048]}, key=["n"], ranged=["n"])
@triton.jit
def silu_gradient_kernel(x_ptr: tl.tensor, dy_ptr: tl.tensor, dx_ptr: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, offsets < n).to(tl.float32)
    gate = tl.sigmoid(x)
    tl.store(dx_ptr + offsets, tl.load(dy_ptr + offsets, offsets < n) * gate * (1 + x * (1 - gate)), offsets < n)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> torch.Tensor:
        (x,) = context.saved_tensors
        dx, n = torch.empty_like(x), x.numel()
        silu_gradient_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, dy.contiguous(), dx, n)
        return dx


@silu_gradient_kernel.workload
def run_backward(n: int, dtype: torch.dtype, device: torch.device) -> None:
    x = torch.randn(n, dtype=dtype, device=device, requires_grad=True)
    Silu.apply(x).backward(torch.randn_like(x))


if __name__ == "__main__":
    x = torch.randn(700, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    ours, torchs = (torch.autograd.grad(silu(x).sum(), x) for silu in (Silu.apply, torch.nn.functional.silu))
    torch.testing.assert_close(ours, torchs)
    print(silu_gradient_kernel.best_config)
