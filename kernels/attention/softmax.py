"""Device functions that fold tiles of keys into a tile of queries' running softmax.

The *sums* are each row's weighted values, its largest exponent so far, and its total weight. The *rows* are the
queries, their positions, the scale in base 2, and the first key that some row may not see. The *keys* are the
two operands and the sequence of `load_keys`.
"""

import triton
import triton.language as tl

from tiletune.kernels.attention.keys import load_keys
from tiletune.kernels.shared.floats import round_to

# Finite, so that a row that has seen nothing yet subtracts no infinities.
LOWEST = tl.constexpr(-3.0e38)
_WORD = tl.constexpr(64)


@triton.jit
def no_sums(TILE_M: tl.constexpr, DEPTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.full((TILE_M,), LOWEST, tl.float32)
    return tl.zeros((TILE_M, DEPTH), tl.float32), peak, tl.zeros_like(peak)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, sums: tl.tensor, UPCAST: tl.constexpr) -> tl.tensor:
    if UPCAST:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums)


@triton.jit
def fold_tile(
    sums: tl.tuple,
    rows: tl.tuple,
    keys: tl.tuple,
    start: tl.tensor,
    TILE_N: tl.constexpr,
    FORM: tl.constexpr,
    CAUSAL: tl.constexpr,
    UPCAST: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    values, peak, total = sums
    q, positions, scale, first_hidden = rows
    k_operand, v_operand, sequence = keys
    scores = _product(q, tl.trans(load_keys(k_operand, sequence, start, TILE_N, q.shape[1], FORM)), None, UPCAST)
    if start + TILE_N > first_hidden:
        last_seen = positions[:, None] if CAUSAL else sequence[3] - 1
        scores = tl.where(tl.arange(0, TILE_N)[None, :] <= last_seen - start, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    v = load_keys(v_operand, sequence, start, TILE_N, q.shape[1], FORM)
    values = _product(round_to(weights, q.dtype, ARCH), v, values * decay[:, None], UPCAST)
    return values, new_peak, total * decay + tl.sum(weights, axis=1)


@triton.jit
def _lowest_bit(word: tl.tensor) -> tl.tensor:
    return ((word & (0 - word)).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127


@triton.jit
def fold_listed(
    sums: tl.tuple,
    rows: tl.tuple,
    keys: tl.tuple,
    listed_ptr: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
    TILE_N: tl.constexpr,
    FORM: tl.constexpr,
    CAUSAL: tl.constexpr,
    UPCAST: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """The keys before `end` in the blocks that a row of the layout lists.

    The row is read into the bits of a word, so that no call builds index lists and no load waits for an index.
    """
    STEPS: tl.constexpr = BLOCK // TILE_N
    bits = tl.arange(0, _WORD)
    for first in tl.range(0, tl.cdiv(end, BLOCK), _WORD, num_stages=1):
        room = end - (first + bits) * BLOCK
        is_listed = tl.load(listed_ptr + first + bits, mask=room > 0, other=0) != 0
        word = tl.sum(is_listed.to(tl.int64) << bits, axis=0)
        steps = tl.sum(tl.where(is_listed, tl.minimum(tl.cdiv(room, TILE_N), STEPS), 0), axis=0)
        for step in tl.range(steps, num_stages=STAGES):
            start = (first + _lowest_bit(word)) * BLOCK + step % STEPS * TILE_N
            word = tl.where(step % STEPS == STEPS - 1, word & (word - 1), word)
            sums = fold_tile(sums, rows, keys, start, TILE_N, FORM, CAUSAL, UPCAST, ARCH)
    return sums
