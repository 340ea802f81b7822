"""Device functions that choose and weight the experts of a block of tokens."""

import triton
import triton.language as tl

from tiletune.kernels.routing.keys import first_key, id_of, to_keys, value_of


@triton.jit
def live_tokens(n_rows_ptr: tl.tensor, limit: tl.tensor) -> tl.tensor:
    if n_rows_ptr is not None:
        limit = tl.minimum(tl.load(n_rows_ptr), limit)
    return limit


@triton.jit
def locate(
    scores_ptr: tl.tensor, strides: tl.tuple, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`strides` is None for a contiguous tensor, whose loads can then be wide whatever its width."""
    if strides is None:
        pointers = scores_ptr + rows.to(tl.int64) * WIDTH + columns
    else:
        pointers = scores_ptr + rows.to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1]
    return pointers


@triton.jit
def _load_rows(
    scores_ptr: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    n_live: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """As [loads, tokens, LANES, one load's experts], so that Triton gives each row to LANES threads.

    Few lanes need few shuffles, which suits many tokens. Many lanes finish a row sooner.
    """
    WIDEST: tl.constexpr = 128 // scores_ptr.dtype.element_ty.primitive_bitwidth
    WIDTH: tl.constexpr = WIDEST if WIDEST * LANES < E_PAD else E_PAD // LANES
    LOADS: tl.constexpr = E_PAD // (LANES * WIDTH)
    pieces = tl.arange(0, LOADS * BLOCK)[:, None]
    rows, experts = first + pieces % BLOCK, pieces // BLOCK * (LANES * WIDTH) + tl.arange(0, LANES * WIDTH)[None, :]
    scores = tl.load(locate(scores_ptr, strides, rows, experts, E), mask=(rows < n_live) & (experts < E), other=0)
    return tl.reshape(scores, (LOADS, BLOCK, LANES, WIDTH))


@triton.jit
def _expert_ids(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two terms: one that is the same constant in every thread, and one for the thread."""
    WIDTH: tl.constexpr = scores.shape[3]
    starts = tl.arange(0, scores.shape[0])[:, None, None, None] * (scores.shape[2] * WIDTH)
    return starts + tl.arange(0, WIDTH)[None, None, None, :], tl.arange(0, scores.shape[2])[None, :] * WIDTH


@triton.jit
def _larger_half(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of two 16-bit floats. Triton's own maximum widens bf16."""
    PROGRAM: tl.constexpr = "max.f16 $0, $1, $2;" if a.dtype == tl.float16 else "max.bf16 $0, $1, $2;"
    return tl.inline_asm_elementwise(PROGRAM, "=h,h,h", [a, b], a.dtype, is_pure=True, pack=1)


@triton.jit
def _softmax_scale(logits: tl.tensor, E: tl.constexpr, ARCH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's maximum, and the sum of its softmax's terms."""
    constants, bases = _expert_ids(logits)
    inside = constants + bases[None, :, :, None] < E
    values = tl.where(inside, logits.to(tl.float32), float("-inf"))
    if ARCH >= 80 and logits.dtype != tl.float32:
        # The logits stay in registers until they are ranked. Widened this early, they would take three times as many.
        peaks = tl.reduce(tl.where(inside, logits, float("-inf")), 0, _larger_half).to(tl.float32)
    else:
        peaks = tl.max(values, axis=0)
    peak = tl.max(tl.max(peaks, axis=2), axis=1, keep_dims=True)
    terms = tl.exp(values - peak[None, :, :, None])
    return peak, tl.sum(tl.sum(tl.sum(terms, axis=3), axis=0), axis=1, keep_dims=True)


@triton.jit
def _top_picks(
    scores: tl.tensor, E: tl.constexpr, K: tl.constexpr, K_PAD: tl.constexpr, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The ids, values and places by id of each row's K best, and its largest value."""
    floor = first_key(scores.dtype)
    constants, bases = _expert_ids(scores)
    keys = to_keys(scores, constants, ARCH)
    if constants.numel * bases.numel > E:
        keys = tl.where(constants + bases[None, :, :, None] < E, keys, (floor - 0x10000)[None, :, :, None])
    picks = tl.arange(0, K_PAD)[None, :]
    found = ()  # type: tuple[tl.tensor, ...]
    for _ in tl.static_range(K):
        # Keys that were taken wrap around to the far end. Hopper adds and compares in one instruction.
        distances = keys + (bases.to(keys.dtype) - floor)[None, :, :, None]
        best = floor + tl.min(tl.min(tl.min(distances, axis=3), axis=0), axis=1, keep_dims=True)
        found = found + (best,)  # noqa: RUF005  Triton cannot unpack into a tuple.
        floor = best + 1
    top = tl.broadcast_to(found[0], (scores.shape[1], K_PAD))
    for pick in tl.static_range(1, K):
        top = tl.where(picks == pick, found[pick], top)
    ids = id_of(top)
    places = tl.zeros_like(ids)
    for pick in tl.static_range(K):
        places += (id_of(found[pick]) < ids).to(tl.int32)
    return ids, value_of(top, scores.dtype), tl.where(picks < K, places, picks), value_of(found[0], scores.dtype)


@triton.jit
def _survivors_first(kept: tl.tensor) -> tl.tensor:
    kept_so_far = tl.cumsum(kept.to(tl.int32), axis=1)
    kept_in_all = tl.sum(kept.to(tl.int32), axis=1, keep_dims=True)
    return tl.where(kept, kept_so_far - 1, kept_in_all + tl.arange(0, kept.shape[1])[None, :] - kept_so_far)


@triton.jit
def pick_experts(
    scores_ptr: tl.tensor,
    strides: tl.tuple,
    given_ptr: tl.tensor,
    first: tl.tensor,
    n_live: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    E_KEPT: tl.constexpr,
    K: tl.constexpr,
    K_PAD: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each pick's expert (-1 if none), fp32 weight and place among its token's picks, as [tokens, K_PAD] tiles.

    Experts from E_KEPT on are still named, and placed last.
    """
    picks, rows = tl.arange(0, K_PAD)[None, :], first + tl.arange(0, BLOCK)[:, None]
    valid = (rows < n_live) & (picks < K)
    if WEIGHTS == "softmax_first" or given_ptr is None:
        scores = _load_rows(scores_ptr, strides, first, n_live, E, E_PAD, BLOCK, LANES)
    if WEIGHTS == "softmax_first":
        peak, total = _softmax_scale(scores, E, ARCH)

    if given_ptr is None:
        # Logits are ranked, since probabilities of different logits can round to the same value, often to 0.
        ids, weights, places, peak = _top_picks(scores, E, K, K_PAD, ARCH)
    else:
        given = tl.load(given_ptr + rows.to(tl.int64) * K + picks, mask=valid, other=0).to(tl.int64)
        valid &= (given >= 0) & (given < E)
        ids = given.to(tl.int32)
        places = tl.broadcast_to(picks, ids.shape)
        if E_KEPT < E:
            places = _survivors_first(valid & (ids < E_KEPT))
        if WEIGHTS == "given":
            weights = tl.load(locate(scores_ptr, strides, rows, picks, K), mask=valid, other=0).to(tl.float32)
        else:
            weights = tl.load(locate(scores_ptr, strides, rows, ids, E), mask=valid, other=0).to(tl.float32)
        if WEIGHTS == "softmax":
            peak = tl.max(tl.where(valid, weights, float("-inf")), axis=1, keep_dims=True)

    if WEIGHTS == "softmax_first":
        weights = tl.exp(weights - peak) / total
    elif WEIGHTS == "softmax":
        terms = tl.where(valid, tl.exp(weights - peak), 0.0)
        weights = terms / tl.sum(terms, axis=1, keep_dims=True)
    return tl.where(valid, ids, -1), weights, places
