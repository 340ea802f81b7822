"""Device functions that load a tile's operands, for the loops of both formats.

`left` is the prepared rows as `runs.py` has them, a descriptor or None, each position's slot or None, and the picks per
token. `weights` is a source, the strides of [expert, half, row, column], the scales with theirs, and a pointer to the
source. `sizes` begins with the rows of a half of the weights, and their columns.
"""

import triton
import triton.language as tl

from tiletune.kernels.shared.tile_io import POINTER


@triton.jit
def rows_of(left: tl.tuple, tile: tl.tuple, M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile's rows in `left`, and which of them count. The workspace's bound keeps their offsets in 32 bits."""
    lanes = tl.arange(0, M)
    rows = tile[1] + lanes
    if left[2] is not None:
        rows = tl.load(left[2] + rows, mask=lanes < tile[2], other=0) // left[3]
    return rows, lanes < tile[2]


@triton.jit
def load_inputs(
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
def halves_and_rows(corner: tl.tuple, lanes: tl.tensor, PER_HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of these rows of a tile. `corner` is an expert, a half and a row."""
    return (lanes // PER_HALF + corner[1]).to(tl.int64), (lanes % PER_HALF + corner[2]).to(tl.int64)


@triton.jit
def load_stored(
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
        halves, rows = halves_and_rows(corner, tl.arange(0, N), N // HALVES)
        strides, columns = weights[1], tl.arange(0, K) + column
        starts = weights[0] + corner[0].to(tl.int64) * strides[0] + halves * strides[1] + rows * strides[2]
        inside = (rows < ends[0])[:, None] & (columns < ends[1])[None, :]
        tile = tl.load(starts[:, None] + columns[None, :].to(tl.int64) * strides[3], mask=inside, other=0.0)
    else:
        tile = weights[0].load([corner[0], corner[1], corner[2], column]).reshape(N, K)
    return tile
