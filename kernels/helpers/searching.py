"""Binary search in rows of sorted boundaries."""

import triton
import triton.language as tl

from tiletune.kernels.helpers import bisection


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
    """How many boundaries of its row lie below each value, or if `right` not above it. NaN lies above them all.

    A row starts `boundary_indices` elements after `boundaries_ptr`. One that does not end within
    BOUNDARIES_UNDERLYING_NUMEL is not read, so the masked lanes of a tile may name rows that do not exist.
    """
    size = tl.cast(BOUNDARIES_SIZE, indexing_dtype)
    # Empty rows are searched as rows of one boundary that do not exist.
    probed, readable = tl.maximum(size, 1), tl.where(size > 0, BOUNDARIES_UNDERLYING_NUMEL, 0)
    count = bisection.bucketize_binary_search(
        values, boundaries_ptr, probed, readable, BOUNDARIES_STRIDE, boundary_indices, indexing_dtype, right,
        sorter_ptr, SORTER_STRIDE, sorter_indices,
    )  # fmt: skip
    return tl.minimum(count, size)
