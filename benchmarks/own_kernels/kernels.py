"""The kernels that are timed, without an autotuner."""

import triton
import triton.language as tl

_TILES_AND_WARPS = [
    *((m, n, 4) for m, n in ((128, 128), (128, 64), (64, 128), (64, 64), (32, 128), (32, 64))),
    *((m, n, 8) for m, n in ((128, 128), (64, 256), (128, 256), (256, 128))),
]
_DEPTHS_AND_STAGES = [(32, 3), (32, 5), (64, 3), (64, 4), (128, 2)]

ADD_CONFIGS = [triton.Config({"BLOCK": block}) for block in (256, 1024)]
MATMUL_CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": 8}, num_warps=warps, num_stages=stages)
    for m, n, warps in _TILES_AND_WARPS
    for k, stages in _DEPTHS_AND_STAGES
]


@triton.jit
def add(x_ptr: tl.tensor, y_ptr: tl.tensor, out_ptr: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, inside) + tl.load(y_ptr + offsets, inside), inside)


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def add_with_heuristic(
    x_ptr: tl.tensor, y_ptr: tl.tensor, out_ptr: tl.tensor, n: int, BLOCK: tl.constexpr, EVEN: tl.constexpr
) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = None if EVEN else offsets < n
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, inside) + tl.load(y_ptr + offsets, inside), inside)


@triton.jit
def matmul(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    M: int,
    N: int,
    K: int,
    # Not `int`, which would keep Triton from specialising on a stride of 1, and so from pipelining.
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_bk: tl.tensor,
    stride_bn: tl.tensor,
    stride_cm: tl.tensor,
    stride_cn: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    # Programs go through groups of tile rows, which share their tiles of b in L2.
    per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first, place = tl.program_id(0) // per_group * GROUP_M, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first, GROUP_M)
    rows = (first + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    steps = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + rows * stride_am + steps[None, :] * stride_ak
    b_ptrs = b_ptr + steps[:, None] * stride_bk + columns * stride_bn
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(a_ptrs, (rows < M) & (steps[None, :] < K - start), 0)
        b = tl.load(b_ptrs, (steps[:, None] < K - start) & (columns < N), 0)
        total = tl.dot(a, b, total)
        a_ptrs += BLOCK_K * stride_ak
        b_ptrs += BLOCK_K * stride_bk
    tl.store(c_ptr + rows * stride_cm + columns * stride_cn, total, (rows < M) & (columns < N))


def add_grid(meta: dict[str, int]) -> tuple[int]:
    return (_tiles(meta["n"], meta["BLOCK"]),)


def matmul_grid(meta: dict[str, int]) -> tuple[int]:
    return (_tiles(meta["M"], meta["BLOCK_M"]) * _tiles(meta["N"], meta["BLOCK_N"]),)


def _tiles(size: int, tile: int) -> int:
    """`triton.cdiv` is slower on the host, which would add to a launch's noise."""
    return (size + tile - 1) // tile
