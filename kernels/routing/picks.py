"""Device functions that choose and weight the experts of a block of tokens."""

import triton
import triton.language as tl


@triton.jit
def _to_keys(values: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Packs value and id into one integer, so that one max finds both.

    A larger value or a lower id gives a larger key; -0 equals +0, and NaN is below everything.
    """
    if values.dtype == tl.float32:
        bits = values.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        order = tl.where(magnitude > 0x7F800000, -0x7FFFFFFF, tl.where(bits < 0, -magnitude, magnitude)).to(tl.int64)
    else:
        INFINITY: tl.constexpr = 0x7C00 if values.dtype == tl.float16 else 0x7F80
        bits = values.to(tl.int16, bitcast=True).to(tl.int32)
        magnitude = bits & 0x7FFF
        order = tl.where(magnitude > INFINITY, -0x7FFF, tl.where(bits < 0, -magnitude, magnitude))
    return (order << 16) | (0xFFFF - experts)


@triton.jit
def _from_keys(keys: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    order = (keys >> 16).to(tl.int32)
    if DTYPE.is_fp32():
        magnitude = tl.abs(order).to(tl.float32, bitcast=True)
    else:
        magnitude = tl.abs(order).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return tl.where(order < 0, -magnitude, magnitude), 0xFFFF - (keys & 0xFFFF).to(tl.int32)


@triton.jit
def _top_keys(keys: tl.tensor, present: tl.tensor, K: tl.constexpr, K_PAD: tl.constexpr) -> tl.tensor:
    LOWEST: tl.constexpr = -(1 << 47) if keys.dtype == tl.int64 else -(1 << 31)
    keys = tl.where(present, keys, LOWEST)
    picks = tl.arange(0, K_PAD)[None, :]
    best = tl.max(keys, axis=1, keep_dims=True)
    top = tl.broadcast_to(best, (keys.shape[0], K_PAD))
    for pick in tl.static_range(1, K):
        best = tl.max(tl.where(keys < best, keys, LOWEST), axis=1, keep_dims=True)
        top = tl.where(picks == pick, best, top)
    return top


@triton.jit
def _exponentials(values: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The terms of a softmax along each row, their sum, and the maximum that was subtracted."""
    peak = tl.max(values, axis=1, keep_dims=True)
    terms = tl.exp(values - peak)
    return terms, tl.sum(terms, axis=1, keep_dims=True), peak


@triton.jit
def pick_experts(
    logits_ptr: tl.tensor,
    given_ptr: tl.tensor,
    tokens: tl.tensor,
    live_tokens: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    E_KEPT: tl.constexpr,
    K: tl.constexpr,
    K_PAD: tl.constexpr,
    SOFTMAX_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each pick's expert (-1 if dropped), weight and place among its token's picks, as [tokens, K_PAD] tiles."""
    DTYPE: tl.constexpr = logits_ptr.dtype.element_ty
    experts = tl.arange(0, E_PAD)[None, :]
    picks = tl.arange(0, K_PAD)[None, :]
    live = (tokens < live_tokens)[:, None]
    rows = tokens.to(tl.int64)[:, None]
    row_ptrs = logits_ptr + rows * token_stride
    if SOFTMAX_FIRST or given_ptr is None:
        logits = tl.load(row_ptrs + experts.to(tl.int64) * expert_stride, mask=live & (experts < E), other=0)
    if SOFTMAX_FIRST:
        terms, total, peak = _exponentials(tl.where(experts < E, logits.to(tl.float32), float("-inf")))
        logits = (terms / total).to(DTYPE)

    if given_ptr is None:
        values, ids = _from_keys(_top_keys(_to_keys(logits, experts), experts < E, K, K_PAD), DTYPE)
        valid = live & (picks < K)
        ids = tl.where(picks < K, ids, E_PAD + picks)
        places = tl.sum((ids[:, None, :] < ids[:, :, None]).to(tl.int32), axis=2)
        kept = valid & (ids < E_KEPT)
    else:
        given = tl.load(given_ptr + rows * K + picks, mask=live & (picks < K), other=0).to(tl.int64)
        valid = live & (picks < K) & (given >= 0) & (given < E)
        values = tl.load(row_ptrs + given * expert_stride, mask=valid, other=0).to(tl.float32)
        if SOFTMAX_FIRST:
            values = (tl.exp(values - peak) / total).to(DTYPE).to(tl.float32)
        ids = given.to(tl.int32)
        kept = valid & (ids < E_KEPT)
        places = tl.broadcast_to(picks, ids.shape)
        if E_KEPT < E:
            kept_so_far = tl.cumsum(kept.to(tl.int32), axis=1)
            kept_in_all = tl.sum(kept.to(tl.int32), axis=1, keep_dims=True)
            places = tl.where(kept, kept_so_far - 1, kept_in_all + picks - kept_so_far)

    if not SOFTMAX_FIRST:
        picked_terms, picked_total, _ = _exponentials(tl.where(valid, values, float("-inf")))
        values = picked_terms / picked_total
    return tl.where(kept, ids, -1), values.to(DTYPE), places
