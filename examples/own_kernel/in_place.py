"""A kernel that updates its input. It is tuned on copies, so the program's tensor is scaled once."""

import torch
import triton
import triton.language as tl

from tiletune.client import autotune


@autotune(
    configs={"BLOCK": [64, 256, 1024]},
    key=["width"],
    restore_value=["x_ptr"],
    axes={"rows": lambda args: args["x_ptr"].shape[0]},
)
@triton.heuristics({"WHOLE": lambda args: args["width"] % args["BLOCK"] == 0})
@triton.jit
def scale_rows_kernel(
    x_ptr: tl.tensor, scales_ptr: tl.tensor, width: int, BLOCK: tl.constexpr, WHOLE: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = None if WHOLE else columns < width
    places = x_ptr + row * width + columns
    tl.store(places, tl.load(places, inside) * tl.load(scales_ptr + row), inside)


def scale_rows_(x: torch.Tensor, scales: torch.Tensor) -> None:
    rows, width = x.shape
    scale_rows_kernel[lambda meta: (rows, triton.cdiv(width, meta["BLOCK"]))](x, scales, width)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, scales = torch.randn(3, 192, device=device), torch.randn(3, device=device)
    expected = x * scales[:, None]
    scale_rows_(x, scales)
    torch.testing.assert_close(x, expected)
    print(scale_rows_kernel.best_config)
