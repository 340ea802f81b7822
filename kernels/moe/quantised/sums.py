"""The loop over the columns of one tile, for each format. Both give the sums as [M, N].

`left` is the prepared rows as `runs.py` has them, a descriptor or None, each position's slot or None, and the picks per
token. `weights` is a source, the strides of [expert, half, row, column], and the scales with theirs. `sizes` begins
with the rows of a half of the weights, and their columns.
"""

import triton
import triton.language as tl

from tiletune.kernels.blocksparse.tiles import no_sums, upright
from tiletune.kernels.moe.quantised.decoding import (
    FIRST_WITH_BF16,
    LARGEST_LOWERED,
    LOWERED_BITS,
    decode_mxfp4,
    scale_of,
    widen_fp8,
)
from tiletune.kernels.shared.tile_io import POINTER


@triton.jit
def _rows_of(left: tl.tuple, tile: tl.tuple, M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile's rows in `left`, and which of them count. The workspace's bound keeps their offsets in 32 bits."""
    lanes = tl.arange(0, M)
    rows = tile[1] + lanes
    if left[2] is not None:
        rows = tl.load(left[2] + rows, mask=lanes < tile[2], other=0) // left[3]
    return rows, lanes < tile[2]


@triton.jit
def _inputs(
    left: tl.tuple, tile: tl.tuple, rows: tl.tuple, column: tl.tensor, K: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    if WHOLE and left[1] is not None:
        inputs = left[1].load([tile[1], column])
    else:
        columns = tl.arange(0, K)[None, :] + column
        inside = rows[1][:, None] & (columns < left[0][1]) if K > 128 else rows[1][:, None]
        inputs = tl.load(left[0][0] + (rows[0][:, None] * left[0][1] + columns), mask=inside, other=0.0)
    return inputs


@triton.jit
def _halves_and_rows(corner: tl.tuple, lanes: tl.tensor, PER_HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of these rows of a tile. `corner` is an expert, a half and a row."""
    return (lanes // PER_HALF + corner[1]).to(tl.int64), (lanes % PER_HALF + corner[2]).to(tl.int64)


@triton.jit
def _stored(
    weights: tl.tuple,
    corner: tl.tuple,
    column: tl.tensor,
    ends: tl.tuple,
    N: tl.constexpr,
    K: tl.constexpr,
    HALVES: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """[N, K] elements as they are stored, with zeros beyond `ends`."""
    if FORM == POINTER:
        halves, rows = _halves_and_rows(corner, tl.arange(0, N), N // HALVES)
        strides, columns = weights[1], tl.arange(0, K) + column
        starts = weights[0] + corner[0].to(tl.int64) * strides[0] + halves * strides[1] + rows * strides[2]
        inside = (rows < ends[0])[:, None] & (columns < ends[1])[None, :]
        tile = tl.load(starts[:, None] + columns[None, :].to(tl.int64) * strides[3], mask=inside, other=0.0)
    else:
        tile = weights[0].load([corner[0], corner[1], corner[2], column]).reshape(N, K)
    return tile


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
    stored = _stored(weights, corner, step * BLOCK, sizes, N, BLOCK, HALVES, FORM)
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
    """The widest tile is multiplied in two pieces, as the registers cannot hold its products beside its sums."""
    SWAP: tl.constexpr = M < 64
    PIECES: tl.constexpr = 2 if N == 256 else 1
    rows, row = _rows_of(left, tile, M), tile[3] * (N // HALVES)
    sums, later_sums = no_sums(M, N // PIECES, SWAP), no_sums(M, N // PIECES, SWAP)
    # A path around the loop would make ptxas serialise the products.
    steps = tl.maximum(tl.cdiv(sizes[1], BLOCK), 1)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=STAGES):
        scales = tl.load(left[0][2] + (rows[0] + step * left[0][3]), mask=rows[1], other=0)
        inputs = _inputs(left, tile, rows, step * BLOCK, BLOCK, WHOLE), scales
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


@triton.jit
def _mxfp4_loop(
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
    LOWERED: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights are the first operand, the only one that Hopper's matrix unit takes from registers.

    It gives the sums as [N, M], and each thread's largest scale bytes.
    """
    rows, corner, strides = _rows_of(left, tile, M), (tile[0], 0, tile[3] * (N // HALVES)), weights[3]
    # Loaded singly and in this order, each scale lands in the thread that needs it, and so do the weights.
    places = tl.arange(0, N * K // 32)
    lanes = (places % (2 * N) // 32) * 16 + (places // (2 * N) & 1) * 8 + (places // 4 & 7)
    halves, weight_rows = _halves_and_rows(corner, lanes, N // HALVES)
    blocks = places // (4 * N) * 4 + (places & 3)
    scale_ptrs = weights[2] + tile[0].to(tl.int64) * strides[0] + halves * strides[1] + weight_rows * strides[2]
    ends = tl.where(weight_rows < sizes[0], sizes[1] // 32, 0)
    # Triton does not load single bytes ahead by itself.
    following = tl.load(scale_ptrs + blocks.to(tl.int64) * strides[3], mask=blocks < ends, other=0)
    sums, largest = no_sums(M, N, True), tl.zeros(places.shape, tl.int32)
    steps = tl.maximum(tl.cdiv(sizes[1], K), 1)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=STAGES):
        exponents = following.reshape(K // 128, 2, N // 16, 8, 4).permute(2, 1, 3, 0, 4).reshape(N, K // 32)
        largest = tl.maximum(largest, following.to(tl.int32))
        later = blocks + (step + 1) * (K // 32)
        following = tl.load(scale_ptrs + later.to(tl.int64) * strides[3], mask=later < ends, other=0)
        words = _stored(weights, corner, step * (K // 8), (sizes[0], sizes[1] // 8), N, K // 8, HALVES, FORM)
        factors, inputs = decode_mxfp4(words, exponents, LOWERED, ARCH), _inputs(left, tile, rows, step * K, K, WHOLE)
        if ARCH == 0 and inputs.dtype == tl.bfloat16:  # The interpreter cannot multiply bf16.
            inputs = inputs.to(tl.float32)
        sums = tl.dot(factors.to(inputs.dtype), tl.trans(inputs), sums, input_precision="ieee")
    return sums, largest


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
    """Decoding is the limit, so it takes the shorter way first. A tile with a scale above 64 is done again."""
    LOWERED: tl.constexpr = ARCH >= FIRST_WITH_BF16 and left[0][0].dtype.element_ty == tl.bfloat16
    sums, largest = _mxfp4_loop(left, weights, tile, sizes, M, WHOLE, N, K, STAGES, HALVES, FORM, LOWERED, ARCH)
    if LOWERED:
        sums *= 2.0**LOWERED_BITS
        if tl.max(largest) > LARGEST_LOWERED:
            sums, _ = _mxfp4_loop(left, weights, tile, sizes, M, WHOLE, N, K, STAGES, HALVES, FORM, False, ARCH)
    return upright(sums, True)
