"""A matmul that does not mask along K, so a pruning function leaves only the tiles that divide it."""

from typing import Any

import torch
import triton
import triton.language as tl

from tiletune.client import autotune


def whole_tiles(configs: list[triton.Config], named_args: dict[str, Any], **kwargs: Any) -> list[triton.Config]:
    return [config for config in configs if named_args["K"] % config.kwargs["BLOCK_K"] == 0]


@autotune(
    configs=[
        triton.Config({"BLOCK": 32, "BLOCK_K": 64}),
        triton.Config({"BLOCK": 32, "BLOCK_K": 32}),
        triton.Config({"BLOCK": 64, "BLOCK_K": 32}, num_stages=4),
        triton.Config({"BLOCK": 128, "BLOCK_K": 32}, num_warps=8, maxnreg=168),
    ],
    key=["M", "N", "K"],
    ranged=["M"],
    prune_configs_by={"early_config_prune": whole_tiles},
    reference=lambda args: {"c_ptr": args["a_ptr"].float() @ args["b_ptr"].float()},
)
@triton.jit
def matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    M: int,
    N: int,
    K: int,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK_K):
        steps = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * K + steps[None, :], rows < M, 0)
        b = tl.load(b_ptr + steps[:, None] * N + columns, columns < N, 0)
        total = tl.dot(a, b, total)
    tl.store(c_ptr + rows * N + columns, total, (rows < M) & (columns < N))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    matmul_kernel[lambda meta: (triton.cdiv(m, meta["BLOCK"]), triton.cdiv(n, meta["BLOCK"]))](a, b, c, m, n, k)
    return c


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = torch.randn(50, 96, device=device).half(), torch.randn(96, 40, device=device).half()
    torch.testing.assert_close(matmul(a, b), (a.float() @ b.float()).half(), atol=1e-2, rtol=2e-3)
    print(matmul_kernel.best_config)
