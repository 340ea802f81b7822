"""Attention for one query, without the matrix unit. It is slow, and never reads a key that the query may not see."""

import triton
import triton.language as tl

from tiletune.kernels.shared.floats import round_to

KEYS = tl.constexpr(16)


@triton.jit
def row_start(source: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    return source + (
        batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1] + tl.cast(row, tl.int64) * strides[2]
    )


@triton.jit
def attend_row(
    starts: tl.tuple,
    strides: tl.tuple,
    some_keys: tl.tensor,
    columns: tl.tensor,
    listed_ptr: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`starts` points to the query, the first key, the first value and the result. It sees the keys before `end`.

    The caller counts to KEYS and to the head's size, as Gluon needs a layout for that.
    """
    columns = columns.to(tl.int64)[None, :]
    q = tl.load(starts[0] + columns * strides[0][3]).to(tl.float32)
    values, peak, total = (columns * 0).to(tl.float32), -3.0e38, 0.0
    for start in tl.range(0, end, KEYS, num_stages=1):
        keys = start + some_keys[:, None]
        is_seen = keys < end
        if listed_ptr is not None:
            is_seen &= tl.load(listed_ptr + keys // BLOCK, mask=is_seen, other=0) != 0
        k = tl.load(starts[1] + keys.to(tl.int64) * strides[1][2] + columns * strides[1][3], mask=is_seen, other=0)
        scores = tl.where(is_seen, tl.sum(q * k.to(tl.float32), axis=1)[:, None] * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(tl.max(scores, 1), 0))
        weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        v = tl.load(starts[2] + keys.to(tl.int64) * strides[2][2] + columns * strides[2][3], mask=is_seen, other=0)
        values = values * decay + tl.sum(weights * v.to(tl.float32), axis=0)[None, :]
        peak, total = new_peak, total * decay + tl.sum(tl.sum(weights, 1), 0)
    result = values / tl.where(total == 0, 1, total)
    tl.store(starts[3] + columns * strides[3][3], round_to(result, starts[3].dtype.element_ty, ARCH))
