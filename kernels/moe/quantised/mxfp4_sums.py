"""The loop over the columns of a tile of MXFP4 weights. `operands.py` describes its arguments.

The weights are the first operand, the only one that Hopper's matrix unit takes from registers, so sums are [N, M].
"""

import triton
import triton.language as tl

from tiletune.kernels.blocksparse.tiles import no_sums, upright
from tiletune.kernels.moe.quantised.decoding import (
    FIRST_WITH_BF16,
    LARGEST_LOWERED,
    LOWERED_BITS,
    decode_lowered,
    decoded_places,
    exact_codes,
    fitting_exponents,
    scale_of,
)
from tiletune.kernels.moe.quantised.operands import halves_and_rows, load_inputs, load_stored, rows_of
from tiletune.kernels.shared.hardware import await_product


@triton.jit
def _lowered_sums(
    left: tl.tuple,
    weights: tl.tuple,
    tile: tl.tuple,
    sizes: tl.tuple,
    M: tl.constexpr,
    WHOLE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    HALVES: tl.constexpr,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Also gives the largest of `fitting_exponents`."""
    IN_FP16: tl.constexpr = left[0][0].dtype.element_ty == tl.float16
    rows, corner, strides = rows_of(left, tile, M), (tile[0], 0, tile[3] * (N // HALVES)), weights[3]
    # Loaded singly and in this order, each scale lands in the thread that needs it, and so do the weights.
    places = tl.arange(0, N * K // 32)
    lanes = (places % (2 * N) // 32) * 16 + (places // (2 * N) & 1) * 8 + (places // 4 & 7)
    halves, weight_rows = halves_and_rows(corner, lanes, N // HALVES)
    blocks, count = places // (4 * N) * 4 + (places & 3), sizes[1] // 32
    # A row past the end has zeros for weights, so it may take any scale, and needs no mask.
    scale_ptrs = weights[2] + tile[0].to(tl.int64) * strides[0] + halves * strides[1]
    scale_ptrs += tl.minimum(weight_rows, sizes[0] - 1) * strides[2] + blocks.to(tl.int64) * strides[3]
    # Triton does not load single bytes ahead by itself.
    following = tl.load(scale_ptrs, mask=blocks < count, other=0).to(tl.int32)
    sums, largest = no_sums(M, N, True), tl.zeros((N, K // 32), tl.int32)
    # A tile that only pads a run takes one step, since a path around the loop would make ptxas serialise the products.
    steps = tl.maximum(tl.cdiv(tl.where(corner[2] < sizes[0], sizes[1], 0), K), 1)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=STAGES):
        exponents = following.reshape(K // 128, 2, N // 16, 8, 4).permute(2, 1, 3, 0, 4).reshape(N, K // 32)
        scale_ptrs += tl.cast(strides[3], tl.int64) * (K // 32)
        following = tl.load(scale_ptrs, mask=blocks < count - (step + 1) * (K // 32), other=0).to(tl.int32)
        words = load_stored(weights, corner, step * (K // 8), (sizes[0], sizes[1] // 8), N, K // 8, HALVES, FORM)
        exponents = fitting_exponents(words, exponents, IN_FP16)
        largest, factors = tl.maximum(largest, exponents), decode_lowered(words, exponents, IN_FP16, ARCH)
        inputs = load_inputs(left, tile, rows, step * K, K, WHOLE)
        if ARCH == 0 and inputs.dtype == tl.bfloat16:  # The interpreter cannot multiply bf16.
            inputs = inputs.to(tl.float32)
        sums = await_product(tl.dot(factors.to(inputs.dtype), tl.trans(inputs), sums, input_precision="ieee"), ARCH)
    return sums, tl.max(largest)


@triton.jit
def _sums_in_fp32(
    left: tl.tuple,
    weights: tl.tuple,
    tile: tl.tuple,
    sizes: tl.tuple,
    M: tl.constexpr,
    N: tl.constexpr,
    HALVES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """For any scales. Its steps are short, as its registers add to those of the other loop."""
    rows, is_row = rows_of(left, tile, M)
    corner, expert = (tile[0], 0, tile[3] * (N // HALVES)), tile[0].to(tl.int64)
    halves, lines = halves_and_rows(corner, tl.arange(0, N)[:, None], N // HALVES)
    word_ptrs = weights[4] + expert * weights[1][0] + halves * weights[1][1] + lines * weights[1][2]
    scale_ptrs = weights[2] + expert * weights[3][0] + halves * weights[3][1] + lines * weights[3][2]
    # The weights and 16-bit inputs are exact in tf32.
    PRECISION: tl.constexpr = (
        "tf32" if ARCH >= FIRST_WITH_BF16 and left[0][0].dtype.element_ty != tl.float32 else "ieee"
    )
    sums, steps = no_sums(M, N, True), tl.maximum(sizes[1] // 16, 1)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=1):
        words = tl.load(word_ptrs + step * 2 + tl.arange(0, 2)[None, :], lines < sizes[0], other=0)
        codes = exact_codes(words[:, :, None] >> tl.arange(0, 8)[None, None, :] * 4).reshape(N, 16)
        scales = scale_of(tl.load(scale_ptrs + tl.cast(step // 2, tl.int64) * weights[3][3], lines < sizes[0], other=0))
        places = rows[:, None] * left[0][1] + decoded_places(tl.arange(0, 16) + step * 16)[None, :]
        inputs = tl.load(left[0][0] + places, is_row[:, None], other=0).to(tl.float32)
        sums = await_product(tl.dot(codes * scales, tl.trans(inputs), sums, input_precision=PRECISION), ARCH)
    return sums


@triton.jit
def mxfp4_sums(
    left: tl.tuple,
    weights: tl.tuple,
    tile: tl.tuple,
    sizes: tl.tuple,
    M: tl.constexpr,
    WHOLE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    HALVES: tl.constexpr,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """[M, N]. Decoding is the limit, so it takes the short way, and does the tile again if a scale forbade that."""
    sums, largest = _lowered_sums(left, weights, tile, sizes, M, WHOLE, N, K, STAGES, HALVES, FORM, ARCH)
    sums *= 2.0**LOWERED_BITS
    if largest > LARGEST_LOWERED:
        sums = _sums_in_fp32(left, weights, tile, sizes, M, N, HALVES, ARCH)
    return upright(sums, True)
