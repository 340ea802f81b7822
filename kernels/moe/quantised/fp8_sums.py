"""The loop over the columns of a tile of fp8 weights. `operands.py` describes its arguments."""

import triton
import triton.language as tl

from tiletune.kernels.blocksparse.tiles import no_sums, upright
from tiletune.kernels.moe.quantised.decoding import scale_of, widen_fp8
from tiletune.kernels.moe.quantised.operands import load_inputs, load_stored, rows_of


@triton.jit
def fp8_product(first: tl.tensor, second: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH == 0:
        first, second = widen_fp8(first, ARCH), widen_fp8(second, ARCH)
    return tl.dot(first, tl.trans(second))


@triton.jit
def _add_run(
    sums: tl.tensor,
    inputs: tl.tuple,
    weights: tl.tuple,
    corner: tl.tuple,
    step: tl.tensor,
    sizes: tl.tuple,
    HALVES: tl.constexpr,
    FORM: tl.constexpr,
    SWAP: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """`inputs` is one run of the rows, and their scales. The matrix unit's own sums are too coarse to carry on."""
    N: tl.constexpr = sums.shape[0 if SWAP else 1]
    BLOCK: tl.constexpr = inputs[0].shape[1]
    PER_HALF: tl.constexpr = N // HALVES
    SHARING: tl.constexpr = PER_HALF if PER_HALF < BLOCK else BLOCK
    strides, groups = weights[3], tl.arange(0, N) // SHARING
    scales_ptr = weights[2] + corner[0].to(tl.int64) * strides[0] + step * strides[3]
    # As scalars, the few scales of a tile cost no multiplication for each sum.
    scales = tl.zeros((N,), tl.float32)
    for group in tl.static_range(N // SHARING):
        half, row = corner[1] + group * SHARING // PER_HALF, corner[2] + group * SHARING % PER_HALF
        scale = tl.load(scales_ptr + half * strides[1] + row // BLOCK * strides[2], mask=row < sizes[0], other=0)
        scales = tl.where(groups >= group, scale_of(scale), scales)
    factors = scales[:, None] * inputs[1][None, :] if SWAP else inputs[1][:, None] * scales[None, :]
    stored = load_stored(weights, corner, step * BLOCK, sizes, N, BLOCK, HALVES, FORM)
    return sums + (fp8_product(stored, inputs[0], ARCH) if SWAP else fp8_product(inputs[0], stored, ARCH)) * factors


@triton.jit
def fp8_sums(
    left: tl.tuple,
    weights: tl.tuple,
    tile: tl.tuple,
    sizes: tl.tuple,
    M: tl.constexpr,
    WHOLE: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    HALVES: tl.constexpr,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """[M, N]. The widest tile is multiplied in two pieces, as registers cannot hold its products beside its sums."""
    SWAP: tl.constexpr = M < 64
    PIECES: tl.constexpr = 2 if N == 256 else 1
    rows, row = rows_of(left, tile, M), tile[3] * (N // HALVES)
    sums, later_sums = no_sums(M, N // PIECES, SWAP), no_sums(M, N // PIECES, SWAP)
    # A path around the loop would make ptxas serialise the products.
    steps = tl.maximum(tl.cdiv(sizes[1], BLOCK), 1)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=STAGES):
        scales = tl.load(left[0][2] + (rows[0] + step * left[0][3]), mask=rows[1], other=0)
        inputs = load_inputs(left, tile, rows, step * BLOCK, BLOCK, WHOLE), scales
        if PIECES == 1:
            sums = _add_run(sums, inputs, weights, (tile[0], 0, row), step, sizes, HALVES, FORM, SWAP, ARCH)
        else:
            later = (tile[0], 1, row) if HALVES == 2 else (tile[0], 0, row + N // 2)
            sums = _add_run(sums, inputs, weights, (tile[0], 0, row), step, sizes, 1, FORM, SWAP, ARCH)
            later_sums = _add_run(later_sums, inputs, weights, later, step, sizes, 1, FORM, SWAP, ARCH)
    sums = upright(sums, SWAP)
    if PIECES == 2:
        sums = tl.join(sums, upright(later_sums, SWAP)).permute(0, 2, 1).reshape(M, N)
    return sums
