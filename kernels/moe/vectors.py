"""The two products for a few tokens, one slot at a time. They need no sort, and the second sums the picks itself.

`picks` is the local ids, the router weights, and each slot's position or None; all are contiguous. `weights` is a
pointer and the strides of [expert, half, row, column], and `bias` the same without the column.
"""

import triton
import triton.language as tl

from tiletune.kernels.moe.activations import activate
from tiletune.kernels.shared.floats import round_to, widen
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start

# A thread's columns, which it sums in its registers.
_RUN = tl.constexpr(8)


@triton.jit
def position_of(picks: tl.tuple, slots: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if picks[2] is not None:
        slots = tl.load(picks[2] + slots, mask=valid, other=0)
    return slots.to(tl.int64)


@triton.jit
def _partial_sums(factors: tl.tensor, inputs: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Over runs of the last dimension."""
    terms = widen(factors, ARCH) * widen(inputs, ARCH)
    return tl.sum(terms.reshape(terms.shape[:-1] + (terms.shape[-1] // _RUN, _RUN)), axis=-1)  # noqa: RUF005


@triton.jit
def store_activated(
    sums: tl.tensor,
    place: tl.tuple,
    bias: tl.tuple,
    picks: tl.tuple,
    numbers: tl.tuple,
    result_ptr: tl.tensor,
    width: tl.tensor,
    HALVES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WEIGHTS_INPUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The halves alternate in `sums`. `place` is their slot, their expert and their first row in a half."""
    N: tl.constexpr = sums.shape[0]
    slot, expert, first = place
    if WEIGHTS_INPUT:
        sums *= tl.load(picks[1] + slot).to(tl.float32)
    if bias[0] is not None:
        lanes = tl.arange(0, N)
        halves, rows = (lanes % HALVES).to(tl.int64), (first + lanes // HALVES).to(tl.int64)
        places = expert * bias[1][0] + halves * bias[1][1] + rows * bias[1][2]
        sums += tl.load(bias[0] + places, rows < width, other=0).to(tl.float32)
    if HALVES == 2:
        gate, up = tl.split(sums.reshape(N // 2, 2))
        values = activate(gate, up, numbers, ACTIVATION)
    else:
        values = activate(None, sums, numbers, ACTIVATION)
    columns = first + tl.arange(0, N // HALVES)
    values = round_to(values, result_ptr.dtype.element_ty, ARCH)
    tl.store(result_ptr + position_of(picks, slot, True) * width + columns, values, columns < width)


@triton.jit
def store_token(
    sums: tl.tensor, out: tl.tuple, token: tl.tensor, rows: tl.tensor, hidden: tl.tensor, ARCH: tl.constexpr
) -> None:
    result = round_to(sums, out[0].dtype.element_ty, ARCH)
    tl.store(out[0] + token.to(tl.int64) * out[1][0] + rows * out[1][1], result, rows < hidden)


@triton.jit(do_not_specialize=["experts", "topk"])
def first_by_slot(
    x: tl.tuple,
    weights: tl.tuple,
    bias: tl.tuple,
    picks: tl.tuple,
    numbers: tl.tuple,
    result_ptr: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    experts: tl.tensor,
    topk: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    HALVES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WEIGHTS_INPUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program computes N // HALVES values of one slot."""
    await_earlier_kernels(ARCH)
    let_next_kernel_start(ARCH)
    blocks, strides = tl.cdiv(width, N // HALVES), weights[1]
    slot, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * (N // HALVES)
    expert = tl.load(picks[0] + slot).to(tl.int64)
    if expert >= 0 and expert < experts:
        lanes = tl.arange(0, N)
        halves, rows = (lanes % HALVES).to(tl.int64), (first + lanes // HALVES).to(tl.int64)
        row_ptrs = (weights[0] + expert * strides[0] + halves * strides[1] + rows * strides[2])[:, None]
        x_ptr = x[0] + (slot // topk).to(tl.int64) * x[1][0]
        partial = tl.zeros((N, K // _RUN), tl.float32)
        for start in tl.range(0, hidden, K, num_stages=STAGES):
            columns = (start + tl.arange(0, K)[None, :]).to(tl.int64)
            inside = (rows < width)[:, None] & (columns < hidden)
            factors = tl.load(row_ptrs + columns * strides[3], inside, other=0, eviction_policy="evict_first")
            partial += _partial_sums(factors, tl.load(x_ptr + columns * x[1][1], columns < hidden, other=0), ARCH)
        sums, place = tl.sum(partial, axis=1), (slot, expert, first)
        store_activated(sums, place, bias, picks, numbers, result_ptr, width, HALVES, ACTIVATION, WEIGHTS_INPUT, ARCH)


@triton.jit
def _picked_factors(
    row_ptrs: tl.tensor, wanted: tl.tensor, columns: tl.tensor, stride: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.load(row_ptrs + columns * stride, wanted & (columns < width), other=0, cache_modifier=".cg")


@triton.jit(do_not_specialize=["experts", "topk"])
def second_by_token(
    values_ptr: tl.tensor,
    weights: tl.tuple,
    bias: tl.tuple,
    picks: tl.tuple,
    scale: tl.tensor,
    out: tl.tuple,
    width: tl.tensor,
    hidden: tl.tensor,
    experts: tl.tensor,
    topk: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PICKS: tl.constexpr,
    WEIGHTS_INPUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program computes N values of one token.

    It starts once the first product has awaited all earlier kernels, so it may read the ids and weights before its own
    wait, past L1. The memory then stays busy between the two products.
    """
    blocks, strides = tl.cdiv(hidden, N), weights[1]
    token, rows = tl.program_id(0) // blocks, (tl.program_id(0) % blocks * N + tl.arange(0, N)).to(tl.int64)
    lanes = tl.arange(0, PICKS)
    slots = token * topk + lanes
    ids = tl.load(picks[0] + slots, lanes < topk, other=-1, cache_modifier=".cg").to(tl.int64)
    valid = (ids >= 0) & (ids < experts)
    wanted = valid[:, None] & (rows < hidden)[None, :]
    row_ptrs = (weights[0] + ids[:, None] * strides[0] + rows[None, :] * strides[2])[:, :, None]
    columns = tl.arange(0, K)[None, None, :].to(tl.int64)
    factors = _picked_factors(row_ptrs, wanted[:, :, None], columns, strides[3], width)
    await_earlier_kernels(ARCH)

    value_ptrs = (values_ptr + position_of(picks, slots, valid) * width)[:, None, None]
    gates = valid if WEIGHTS_INPUT else tl.load(picks[1] + slots, valid, other=0)
    gates = gates.to(tl.float32)[:, None]
    partial = _partial_sums(factors, tl.load(value_ptrs + columns, valid[:, None, None] & (columns < width), 0), ARCH)
    for start in tl.range(K, width, K, num_stages=1):
        here = start + columns
        following = _picked_factors(row_ptrs, wanted[:, :, None], here, strides[3], width)
        partial += _partial_sums(following, tl.load(value_ptrs + here, valid[:, None, None] & (here < width), 0), ARCH)
    # In one reduction, a thread first adds up its own picks.
    sums = tl.sum((partial * gates[:, :, None]).permute(1, 0, 2).reshape(N, PICKS * K // _RUN), axis=1)
    if bias[0] is not None:
        biases = tl.load(bias[0] + ids[:, None] * bias[1][0] + rows[None, :] * bias[1][2], wanted, other=0)
        sums += tl.sum(biases.to(tl.float32) * gates, axis=0)
    store_token(sums * scale, out, token, rows, hidden, ARCH)
