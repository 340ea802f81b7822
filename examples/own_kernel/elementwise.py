"""An elementwise kernel: one changed import, and a workload so that workers can tune it for any size."""

import torch
import triton
import triton.language as tl

from tiletune.client import autotune


@autotune(configs={"BLOCK": [128, 1024, 4096], "num_warps": [4, 8]}, key=["n"], ranged=["n"])
@triton.jit
def add_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, out_ptr: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, inside) + tl.load(y_ptr + offsets, inside), inside)


def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.numel()
    add_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n)
    return out


@add_kernel.workload
def run_add(n: int, dtype: torch.dtype, device: torch.device) -> None:
    add(torch.randn(n, dtype=dtype, device=device), torch.randn(n, dtype=dtype, device=device))


if __name__ == "__main__":
    x, y = torch.randn(2, 1000, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(add(x, y), x + y)
    print(add_kernel.best_config)
