"""A grouped product with quantised weights. It finds, finishes and stores tiles as `moe/tiles.py` does."""

import triton
import triton.language as tl

from tiletune.kernels.moe.quantised.fp8_sums import fp8_sums
from tiletune.kernels.moe.quantised.mxfp4_sums import mxfp4_sums
from tiletune.kernels.moe.quantised.runs import store_runs
from tiletune.kernels.moe.tiles import activated, find_tile, store_tile, tile_of
from tiletune.kernels.shared.floats import round_to
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start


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
    POWER_OF_TWO: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    left, weights, result, finish, sizes = operands[0], operands[1], operands[2], operands[3], operands[4]
    if left[0][2] is not None:
        sums = fp8_sums(left, weights, tile, sizes, M, WHOLE, N, K, STAGES, HALVES, FORM, ARCH)
    else:
        sums = mxfp4_sums(left, weights, tile, sizes, M, WHOLE, N, K, STAGES, HALVES, FORM, ARCH)
    values = activated(sums, finish, tile, tile[3] * (N // HALVES), sizes[0], HALVES, ACTIVATION)
    if result[2][0] is None:
        store_tile(result, values, tile, sizes[2], WHOLE, ARCH)
    else:
        # Rounded as if they had been stored first, so that the result does not depend on which kernel prepares them.
        values = round_to(values, result[0].dtype.element_ty, ARCH)
        store_runs(result[2], values, tile[1], tile[2], tile[3] * values.shape[1], K, POWER_OF_TWO, ARCH)


@triton.jit(do_not_specialize=["n_rows", "n_slots", "topk", "total_at", "column_tiles"])
def quantised_product(
    rows: tl.tuple,
    n_rows: tl.tensor,
    slots_ptr: tl.tensor,
    topk: tl.tensor,
    rows_descriptor: tl.tensor,
    weights: tl.tensor,
    stored: tl.tuple,
    scales: tl.tuple,
    result_ptr: tl.tensor,
    result_descriptor: tl.tensor,
    prepared: tl.tuple,
    n_slots: tl.tensor,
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
    POWER_OF_TWO: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`rows` are prepared, and have scales if the weights are fp8. The other arguments are `grouped_product`'s.

    `stored` is the weights' pointer and strides, even where `weights` is a descriptor.
    If `prepared` has a pointer, the result goes there, ready for the next product. `result_ptr` then gives the dtype.
    """
    left = (rows[0], rows[1], rows[2], n_rows), rows_descriptor, slots_ptr, topk
    result = result_ptr, result_descriptor, (prepared[0], prepared[1], prepared[2], n_slots)
    operands = left, (weights, stored[1], scales[0], scales[1], stored[0]), result, finish, sizes
    # The sort has ended by now, so a program finds its work while the rows are still being written, past L1.
    if PERSISTENT:
        total = tl.load(tables[2] + total_at, cache_modifier=".cg") * column_tiles
        await_earlier_kernels(ARCH)
        let_next_kernel_start(ARCH)
        for work in tl.range(tl.program_id(0), total, tl.num_programs(0), num_stages=STAGES, flatten=True):
            tile = find_tile(tables, work, column_tiles, M)
            _compute_tile(operands, tile, M, True, N, K, STAGES, HALVES, FORM, ACTIVATION, POWER_OF_TWO, ARCH)
    else:
        entry = tl.load(tables[0] + tl.program_id(0) // column_tiles, cache_modifier=".cg")
        if entry < 0:
            await_earlier_kernels(ARCH)
        else:
            tile = tile_of(entry, tables[1], tl.program_id(0), column_tiles, M, ".cg")
            await_earlier_kernels(ARCH)
            let_next_kernel_start(ARCH)
            if HEIGHTS > 1 and tile[2] <= M // 2:
                _compute_tile(operands, tile, M // 2, False, N, K, STAGES, HALVES, FORM, ACTIVATION, POWER_OF_TWO, ARCH)
            else:
                _compute_tile(operands, tile, M, True, N, K, STAGES, HALVES, FORM, ACTIVATION, POWER_OF_TWO, ARCH)
