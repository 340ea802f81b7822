"""The loop of the binary search."""

import triton
import triton.language as tl

from tiletune.kernels.helpers.arithmetic import comparable


@triton.jit
def bucketize_binary_search(
    values: tl.tensor,
    boundaries_ptr: tl.tensor,
    BOUNDARIES_SIZE: int,
    BOUNDARIES_UNDERLYING_NUMEL: int,
    BOUNDARIES_STRIDE: int,
    boundary_indices: tl.tensor,
    indexing_dtype: tl.dtype,
    right: tl.constexpr,
    sorter_ptr: tl.tensor,
    SORTER_STRIDE: int,
    sorter_indices: tl.tensor,
) -> tl.tensor:
    """The size must not be the constant 0: Triton 3.6 aborts on a loop over tiles that it knows will never run."""
    remaining = tl.cast(BOUNDARIES_SIZE, indexing_dtype)
    values = comparable(tl.where(True, values, values))
    values, row_starts = tl.broadcast(values, boundary_indices + tl.full((), 0, indexing_dtype))
    if sorter_ptr is not None:
        values, sorter_row_ptr = tl.broadcast(values, sorter_ptr + sorter_indices)
    count = tl.full(values.shape, 0, indexing_dtype)
    row_exists = count + row_starts + (remaining - 1) * BOUNDARIES_STRIDE < BOUNDARIES_UNDERLYING_NUMEL
    # The answer lies in [count, count + remaining]. All lanes share `remaining`, and no probe leaves the row.
    while remaining > 0:
        step = remaining - (remaining >> 1)
        probe = count + (step - 1)
        if sorter_ptr is not None:
            probe = tl.load(sorter_row_ptr + probe * SORTER_STRIDE, mask=row_exists, other=0).to(indexing_dtype)
        boundary = comparable(tl.load(boundaries_ptr + row_starts + probe * BOUNDARIES_STRIDE, mask=row_exists))
        is_below = boundary <= values if right else boundary < values
        count = tl.where(is_below | (values != values), count + step, count)
        remaining >>= 1
    return count
