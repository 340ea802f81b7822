"""Prepares the rows that quantised weights multiply, a run of columns at a time.

For fp8 a run is quantised, and for MXFP4 it is reordered. `prepared` is the pointer to contiguous rows that are padded
with zeros to whole runs, their length, and for fp8 the pointer to the scales [runs, rows] and the number of rows.
"""

import triton
import triton.language as tl

from tiletune.kernels.moe.quantised.decoding import in_decoded_order
from tiletune.kernels.shared.floats import narrow, widen
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start


@triton.jit
def scale_for(largest: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """Of runs with these largest magnitudes."""
    scales = tl.div_rn(tl.maximum(largest, 1e-10), 448.0)
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def quantised(values: tl.tensor, scales: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """As the bits of e4m3."""
    # Triton's own division is approximate, and would round some values to the other neighbour.
    if ARCH == 0:  # The interpreter's fma rounds twice.
        quotients = tl.div_rn(values, scales)
    else:
        # One correction with the exact remainder rounds as that division does, in a quarter of its instructions.
        inverses = tl.div_rn(1.0, scales)
        rough = values * inverses
        quotients = tl.fma(tl.fma(rough, scales, values * -1.0), inverses * -1.0, rough)
    return narrow(quotients, "float8_e4m3fn", ARCH)


@triton.jit
def store_runs(
    prepared: tl.tuple,
    values: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    RUN: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Stores the first `count` rows of `values`, in the layer's dtype, at this row and column. fp8 needs whole runs."""
    M: tl.constexpr = values.shape[0]
    N: tl.constexpr = values.shape[1]
    lanes, columns = tl.arange(0, M)[:, None], column + tl.arange(0, N)[None, :]
    rows = (first + lanes).to(tl.int64)
    if prepared[2] is None:
        values, columns = in_decoded_order(values, column)
    else:
        runs = widen(values, ARCH).reshape(M, N // RUN, RUN)
        scales = scale_for(tl.max(tl.abs(runs), axis=2), POWER_OF_TWO)
        starts = column + tl.arange(0, N // RUN)[None, :] * RUN
        places = (starts // RUN).to(tl.int64) * prepared[3] + rows
        tl.store(prepared[2] + places, scales, (lanes < count) & (starts < prepared[1]))
        bits = quantised(runs, scales[:, :, None], ARCH).reshape(M, N)
        values = bits.to(prepared[0].dtype.element_ty, bitcast=True)
    tl.store(prepared[0] + rows * prepared[1] + columns, values, (lanes < count) & (columns < prepared[1]))


@triton.jit(do_not_specialize=["n_rows"])
def prepare_rows(
    source: tl.tuple,
    prepared: tl.tuple,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    RUN: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    IS_BETWEEN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`source` is a pointer and its two strides. `prepared` lacks the number of rows.

    The next product reads the sort's tables at once. Between the products, the first has already waited for them.
    """
    if IS_BETWEEN:
        let_next_kernel_start(ARCH)
    await_earlier_kernels(ARCH)
    if not IS_BETWEEN:
        let_next_kernel_start(ARCH)
    blocks = tl.cdiv(n_columns, N)
    first, column = tl.program_id(0) // blocks * M, tl.program_id(0) % blocks * N
    rows, columns = first + tl.arange(0, M)[:, None], column + tl.arange(0, N)[None, :]
    pointers = source[0] + rows.to(tl.int64) * source[1][0] + columns.to(tl.int64) * source[1][1]
    values = tl.load(pointers, (rows < n_rows) & (columns < n_columns), other=0)
    target = prepared[0], prepared[1], prepared[2], n_rows
    store_runs(target, values, first, n_rows - first, column, RUN, POWER_OF_TWO, ARCH)
