"""A grouped product: tiles of sorted slots, each times its expert's weights.

`left` is the rows' pointer, their two strides, a descriptor or None, each position's slot or None, and the picks per
token. `weights` is a source and the strides of [expert, half, row, column]. `result` is a pointer and a descriptor or
None. `finish` is the bias, its three strides, the positions' router weights, and the activation's numbers.
"""

import triton
import triton.language as tl

from tiletune.kernels.blocksparse.tiles import accumulate, no_sums, upright
from tiletune.kernels.moe.activations import activate
from tiletune.kernels.shared.floats import round_to
from tiletune.kernels.shared.hardware import await_earlier_kernels, await_product, let_next_kernel_start
from tiletune.kernels.shared.tile_io import DESCRIPTOR, POINTER

# So many row tiles of an expert run side by side, and share its weights in L2.
_BAND = tl.constexpr(16)


@triton.jit
def find_tile(tables: tl.tuple, work: tl.tensor, column_tiles: tl.tensor, M: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its expert, first position, number of rows and column tile."""
    entry = tl.load(tables[0] + work // column_tiles)
    expert, first, count, column = tile_of(entry, tables[1], work, column_tiles, M, "")
    return expert, first, count, column


@triton.jit
def tile_of(
    entry: tl.tensor,
    offsets_ptr: tl.tensor,
    work: tl.tensor,
    column_tiles: tl.tensor,
    M: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The same, from its entry in the tile map."""
    expert, number = entry & 0xFFFF, entry >> 16
    start = tl.load(offsets_ptr + expert, cache_modifier=CACHE) + number // _BAND * (_BAND * M)
    end = tl.load(offsets_ptr + expert + 1, cache_modifier=CACHE)
    band = tl.minimum(tl.cdiv(end - start, M), _BAND)
    place = number % _BAND * column_tiles + work % column_tiles
    first = start + place % band * M
    return expert, first, tl.minimum(end - first, M), place // band


@triton.jit
def _weight_tile(
    weights: tl.tuple,
    corner: tl.tuple,
    sizes: tl.tuple,
    N: tl.constexpr,
    K: tl.constexpr,
    HALVES: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """[K, N], with the gate's columns first. `corner` is an expert, a row of each half and a column."""
    expert, row, column = corner
    if FORM == POINTER:
        strides, lanes = weights[1], tl.arange(0, N)
        rows, columns = row + lanes % (N // HALVES), column + tl.arange(0, K)[:, None]
        starts = (lanes // (N // HALVES)).to(tl.int64) * strides[1] + rows.to(tl.int64) * strides[2]
        pointers = weights[0] + expert.to(tl.int64) * strides[0] + starts[None, :] + columns.to(tl.int64) * strides[3]
        tile = tl.load(pointers, mask=(rows < sizes[0])[None, :] & (columns < sizes[1]), other=0)
    elif FORM == DESCRIPTOR:
        tile = tl.trans(weights[0].load([expert, 0, row, column]).reshape(N, K))
    else:
        tile = weights[0].load([expert, 0, column, row]).reshape(K, N)
    return tile


@triton.jit
def _split(sums: tl.tensor, HALVES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Into two halves, or into even and odd columns. Either pair lies in one thread."""
    M: tl.constexpr = sums.shape[0]
    N: tl.constexpr = sums.shape[1] // 2
    first, second = tl.split(sums.reshape(M, 2, N).permute(0, 2, 1) if HALVES == 2 else sums.reshape(M, N, 2))
    return first, second


@triton.jit
def activated(
    sums: tl.tensor,
    finish: tl.tuple,
    tile: tl.tuple,
    row: tl.tensor,
    n_rows: tl.tensor,
    HALVES: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    bias_ptr, strides, gates_ptr = finish[0], finish[1], finish[2]
    if gates_ptr is not None:
        lanes = tl.arange(0, sums.shape[0])
        sums *= tl.load(gates_ptr + tile[1] + lanes, mask=lanes < tile[2], other=0).to(tl.float32)[:, None]
    if bias_ptr is not None:
        columns = tl.arange(0, sums.shape[1])
        halves, rows = columns // (sums.shape[1] // HALVES), row + columns % (sums.shape[1] // HALVES)
        places = tile[0].to(tl.int64) * strides[0] + halves.to(tl.int64) * strides[1] + rows.to(tl.int64) * strides[2]
        sums += tl.load(bias_ptr + places, mask=rows < n_rows, other=0).to(tl.float32)[None, :]
    if ACTIVATION == "relu2":
        sums = activate(None, sums, finish[3], ACTIVATION)
    elif ACTIVATION != "none":
        gate, up = _split(sums, HALVES)
        sums = activate(gate, up, finish[3], ACTIVATION)
    return sums


@triton.jit
def store_tile(
    result: tl.tuple, values: tl.tensor, tile: tl.tuple, width: tl.tensor, WHOLE: tl.constexpr, ARCH: tl.constexpr
) -> None:
    M: tl.constexpr = values.shape[0]
    N: tl.constexpr = values.shape[1]
    first, count, column = tile[1], tile[2], tile[3] * N
    values = round_to(values, result[0].dtype.element_ty, ARCH)
    if WHOLE and result[1] is not None:
        # Row r of place p is position p + r - M. Rows from M on lie outside, so the engine drops another expert's.
        skipped = -count + M
        if result[1].block_shape[2] < N:
            low, high = _split(values, 2)
            result[1].store([first + count, skipped, column], low.reshape(1, M, N // 2))
            result[1].store([first + count, skipped, column + N // 2], high.reshape(1, M, N // 2))
        else:
            result[1].store([first + count, skipped, column], values.reshape(1, M, N))
    else:
        rows, columns = tl.arange(0, M)[:, None], column + tl.arange(0, N)[None, :]
        tl.store(result[0] + (first + rows).to(tl.int64) * width + columns, values, (rows < count) & (columns < width))


@triton.jit
def _compute_tile(
    operands: tl.tuple,
    tile: tl.tuple,
    M: tl.constexpr,
    WHOLE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    HALVES: tl.constexpr,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Descriptors serve only a WHOLE tile, whose height they were made for."""
    left, weights, result, finish, sizes = operands[0], operands[1], operands[2], operands[3], operands[4]
    SWAP: tl.constexpr = M < 64
    BY_DESCRIPTOR: tl.constexpr = WHOLE and left[2] is not None
    expert, first, count, row = tile[0], tile[1], tile[2], tile[3] * (N // HALVES)
    if not BY_DESCRIPTOR:
        lanes = tl.arange(0, M)
        rows = first + lanes
        if left[3] is not None:
            rows = tl.load(left[3] + rows, mask=lanes < count, other=0) // left[4]
        row_ptrs = left[0] + rows.to(tl.int64)[:, None] * left[1][0]
    # A path around the loop would make ptxas serialise the products, and give a persistent kernel a second loop.
    sums, steps = no_sums(M, N, SWAP), tl.maximum(tl.cdiv(sizes[1], K), 1)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=STAGES):
        if BY_DESCRIPTOR:
            inputs = left[2].load([first, step * K])
        else:
            columns = step * K + tl.arange(0, K)[None, :]
            inside = (lanes < count)[:, None] & (columns < sizes[1])
            inputs = tl.load(row_ptrs + columns.to(tl.int64) * left[1][1], mask=inside, other=0)
        factors = _weight_tile(weights, (expert, row, step * K), sizes, N, K, HALVES, FORM)
        sums = accumulate(sums, inputs, factors, SWAP, PRECISION)
        if SWAP and HALVES == 2 and FORM != POINTER:  # Triton joins the halves in registers.
            sums = await_product(sums, ARCH)
    values = activated(upright(sums, SWAP), finish, tile, row, sizes[0], HALVES, ACTIVATION)
    store_tile(result, values, tile, sizes[2], WHOLE, ARCH)


@triton.jit(do_not_specialize=["topk", "total_at", "column_tiles"])
def grouped_product(
    rows: tl.tuple,
    topk: tl.tensor,
    rows_descriptor: tl.tensor,
    weights: tl.tensor,
    weight_strides: tl.tuple,
    result_ptr: tl.tensor,
    result_descriptor: tl.tensor,
    finish: tl.tuple,
    sizes: tl.tuple,
    tables: tl.tuple,
    total_at: tl.tensor,
    column_tiles: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    HEIGHTS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    HALVES: tl.constexpr,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`sizes` is the rows of a half of the weights, their columns, and the result's width.

    `tables` is routing's tile map, offsets and tile offsets; the last hold the number of row tiles at `total_at`.
    An expert's last rows get the lowest of HEIGHTS heights that holds them, each half of the one before.
    """
    await_earlier_kernels(ARCH)
    let_next_kernel_start(ARCH)
    # Triton 3.6 cannot launch with a descriptor inside a tuple.
    left = rows[0], rows[1], rows_descriptor, rows[2], topk
    operands = left, (weights, weight_strides), (result_ptr, result_descriptor), finish, sizes
    total = tl.load(tables[2] + total_at) * column_tiles
    if PERSISTENT:
        for work in tl.range(tl.program_id(0), total, tl.num_programs(0), num_stages=STAGES, flatten=True):
            tile = find_tile(tables, work, column_tiles, M)
            _compute_tile(operands, tile, M, True, N, K, STAGES, HALVES, FORM, ACTIVATION, PRECISION, ARCH)
    elif tl.program_id(0) < total:
        tile = find_tile(tables, tl.program_id(0), column_tiles, M)
        if HEIGHTS > 2 and tile[2] <= M // 4:
            _compute_tile(operands, tile, M // 4, False, N, K, STAGES, HALVES, FORM, ACTIVATION, PRECISION, ARCH)
        elif HEIGHTS > 1 and tile[2] <= M // 2:
            _compute_tile(operands, tile, M // 2, False, N, K, STAGES, HALVES, FORM, ACTIVATION, PRECISION, ARCH)
        else:
            _compute_tile(operands, tile, M, True, N, K, STAGES, HALVES, FORM, ACTIVATION, PRECISION, ARCH)
