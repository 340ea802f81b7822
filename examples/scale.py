"""A kernel of your own. Tune it with `tiletune tune scale n=1000 --kernels examples/scale.py`, then run this file."""

import torch
import triton
import triton.language as tl

from tiletune.client import Axis, Tolerance, Tunable, register, resolve


@triton.jit
def _scale(x_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offsets, 2 * tl.load(x_ptr + offsets, mask=offsets < n), mask=offsets < n)


def launch(config: dict[str, int], x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    _scale[(triton.cdiv(len(x), config["BLOCK"]),)](x, out, len(x), **config)
    return out


register(
    Tunable(
        name="scale",
        axes=[Axis("n", ranged=True, bucketed=True)],
        space=[{"BLOCK": [256, 1024, 4096], "num_warps": [4, 8]}],
        default=lambda shape: {"BLOCK": 1024, "num_warps": 4},
        make_inputs=lambda shape, device: [torch.randn(shape["n"], device=device)],
        launch=launch,
        reference=lambda x: 2 * x,
        tolerance=lambda shape: Tolerance(atol=0, rtol=0),
        bytes=lambda shape: 8 * shape["n"],
        flops=lambda shape: shape["n"],
    )
)

if __name__ == "__main__":
    x = torch.ones(1000, device="cuda" if torch.cuda.is_available() else "cpu")
    answer = resolve("scale", n=len(x))
    print(answer.match, launch(answer.config, x).sum().item())
