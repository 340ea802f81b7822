"""A matrix-vector product whose programs may share a row and add atomically. Those configs first clear the output."""

from typing import Any

import torch
import triton
import triton.language as tl

from tiletune.client import autotune


def clear_output(args: dict[str, Any]) -> None:
    args["out_ptr"].zero_()


@autotune(
    configs=[
        {"BLOCK": [256, 1024], "SPLIT": [1]},
        {"BLOCK": [256], "SPLIT": [2, 4], "pre_hook": [clear_output]},
    ],
    key=["rows", "K"],
)
@triton.jit
def matvec_kernel(
    a_ptr: tl.tensor, x_ptr: tl.tensor, out_ptr: tl.tensor, rows: int, K: int, BLOCK: tl.constexpr, SPLIT: tl.constexpr
) -> None:
    row, total = tl.program_id(0), tl.zeros((BLOCK,), tl.float32)
    for start in range(tl.program_id(1) * BLOCK, K, SPLIT * BLOCK):
        steps = start + tl.arange(0, BLOCK)
        total += tl.load(a_ptr + row * K + steps, steps < K, 0) * tl.load(x_ptr + steps, steps < K, 0)
    if SPLIT == 1:
        tl.store(out_ptr + row, tl.sum(total))
    else:
        tl.atomic_add(out_ptr + row, tl.sum(total))


def matvec(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    out = a.new_empty(len(a))
    matvec_kernel[lambda meta: (len(a), meta["SPLIT"])](a, x, out, *a.shape)
    return out


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, x = torch.randn(3, 1000, device=device), torch.randn(1000, device=device)
    torch.testing.assert_close(matvec(a, x), (a * x).sum(1), atol=1e-4, rtol=1e-4)
    print(matvec_kernel.best_config)
