"""The two products of quantised experts for a few tokens. They divide their work as `moe/vectors.py` does.

A thread takes 16 bytes of each of N rows, which is a *group* of columns. Tiles are [groups, rows, columns of a group],
since Triton spreads its threads over the first of two dimensions that are equally good to load along.

`weights` and `scales` are each a pointer and the strides of [expert, half, row, column]. SHARING rows share a scale,
and so do BLOCK columns. MXFP4 weights come as bytes, whose strides tell Triton more about their alignment.
"""

import triton
import triton.language as tl

from tiletune.kernels.moe.quantised.decoding import fp16_codes, scale_of, widen_fp8
from tiletune.kernels.moe.quantised.runs import quantised, scale_for
from tiletune.kernels.moe.vectors import position_of, store_activated, store_token
from tiletune.kernels.shared.floats import widen
from tiletune.kernels.shared.hardware import await_earlier_kernels, let_next_kernel_start


@triton.jit
def _stored(
    row_ptrs: tl.tuple,
    wanted: tl.tensor,
    groups: tl.tensor,
    depth: tl.tensor,
    scale_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """These groups of the weights, and their scales. `row_ptrs` point to the rows of both."""
    if row_ptrs[0].dtype.element_ty == tl.uint8:
        inside, blocks = wanted & (groups * 32 < depth), groups
        word_ptrs = (row_ptrs[0] + groups * 16).to(tl.pointer_type(tl.int32)) + tl.arange(0, 4)[None, None, :]
        values = tl.load(word_ptrs, inside, other=0, cache_modifier=".cg")
    else:
        inside, blocks = wanted & (groups * 16 < depth), groups // (BLOCK // 16)
        places = groups * 16 + tl.arange(0, 16)[None, None, :]
        values = tl.load(row_ptrs[0] + places, wanted & (places < depth), other=0.0, cache_modifier=".cg")
    # Read singly, each scale lands in the thread that needs it.
    blocks = tl.max_contiguous(blocks.to(tl.int64) * scale_stride, [1, 1, 1])
    return values, tl.load(row_ptrs[1] + blocks, inside, other=0, cache_modifier=".cg")


@triton.jit
def _sixteen_inputs(source: tl.tuple, columns: tl.tensor, depth: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """`source` is the rows' pointers, their stride, and which rows count. Two loads of 8 keep all 16 in one thread."""
    places = (columns + tl.arange(0, 8)[None, None, :]).to(tl.int64)
    low = widen(tl.load(source[0] + places * source[1], source[2] & (places < depth), other=0), ARCH)
    high = widen(tl.load(source[0] + (places + 8) * source[1], source[2] & (places + 8 < depth), other=0), ARCH)
    return tl.join(low, high).permute(0, 1, 3, 2).reshape(low.shape[0], 1, 16)


@triton.jit
def _group_sums(
    stored: tl.tuple,
    source: tl.tuple,
    groups: tl.tensor,
    depth: tl.tensor,
    BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """[groups, rows, 1]."""
    GROUPS: tl.constexpr = stored[0].shape[0]
    N: tl.constexpr = stored[0].shape[1]
    if stored[0].dtype == tl.int32:
        low = _sixteen_inputs(source, groups * 32, depth, ARCH)
        inputs = tl.join(low, _sixteen_inputs(source, groups * 32 + 16, depth, ARCH)).permute(0, 1, 3, 2)
        inputs = inputs.reshape(GROUPS, 1, 4, 2, 4).permute(0, 1, 2, 4, 3).reshape(GROUPS, 1, 32)
        # At 2^-14 of their values, the codes times any 16-bit input are exact in fp32.
        factors = fp16_codes(stored[0], ARCH).reshape(GROUPS, N, 32).to(tl.float32)
        sums = tl.sum(factors * inputs, axis=2, keep_dims=True) * scale_of(stored[1]) * 16384.0
    else:
        runs = _sixteen_inputs(source, groups * 16, depth, ARCH).reshape(GROUPS * 16 // BLOCK, BLOCK)
        scales = scale_for(tl.max(tl.abs(runs), axis=1, keep_dims=True), POWER_OF_TWO)
        inputs = (widen_fp8(quantised(runs, scales, ARCH), ARCH) * scales).reshape(GROUPS, 1, 16)
        sums = tl.sum(widen_fp8(stored[0], ARCH) * inputs, axis=2, keep_dims=True) * scale_of(stored[1])
    return sums


@triton.jit(do_not_specialize=["experts", "topk"])
def scaled_first_by_slot(
    x: tl.tuple,
    weights: tl.tuple,
    scales: tl.tuple,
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
    HALVES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WEIGHTS_INPUT: tl.constexpr,
    SHARING: tl.constexpr,
    BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program computes N // HALVES values of one slot."""
    await_earlier_kernels(ARCH)
    let_next_kernel_start(ARCH)
    GROUP: tl.constexpr = 32 if weights[0].dtype.element_ty == tl.uint8 else 16
    blocks = tl.cdiv(width, N // HALVES)
    slot, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * (N // HALVES)
    expert = tl.load(picks[0] + slot).to(tl.int64)
    if expert >= 0 and expert < experts:
        lanes = tl.arange(0, N)[None, :, None]
        halves, rows = (lanes % HALVES).to(tl.int64), (first + lanes // HALVES).to(tl.int64)
        row_ptrs = (
            weights[0] + expert * weights[1][0] + halves * weights[1][1] + rows * weights[1][2],
            scales[0] + expert * scales[1][0] + halves * scales[1][1] + rows // SHARING * scales[1][2],
        )
        source = x[0] + (slot // topk).to(tl.int64) * x[1][0], x[1][1], True
        partial = tl.zeros((K // GROUP, N, 1), tl.float32)
        for step in tl.range(tl.cdiv(hidden, K), num_stages=1):
            groups = step * (K // GROUP) + tl.arange(0, K // GROUP)[:, None, None]
            stored = _stored(row_ptrs, rows < width, groups, hidden, scales[1][3], BLOCK)
            partial += _group_sums(stored, source, groups, hidden, BLOCK, POWER_OF_TWO, ARCH)
        sums, place = tl.sum(partial.reshape(K // GROUP, N), axis=0), (slot, expert, first)
        store_activated(sums, place, bias, picks, numbers, result_ptr, width, HALVES, ACTIVATION, WEIGHTS_INPUT, ARCH)


@triton.jit(do_not_specialize=["experts", "topk"])
def scaled_second_by_token(
    values_ptr: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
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
    SHARING: tl.constexpr,
    BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program computes N values of one token. Like `second_by_token`, it reads its first weights before its wait."""
    GROUP: tl.constexpr = 32 if weights[0].dtype.element_ty == tl.uint8 else 16
    blocks = tl.cdiv(hidden, N)
    token, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * N
    places = tl.arange(0, PICKS * K // GROUP)[:, None, None]
    lanes, groups = places // (K // GROUP), places % (K // GROUP)
    slots, rows = token * topk + lanes, (first + tl.arange(0, N)[None, :, None]).to(tl.int64)
    ids = tl.load(picks[0] + slots, lanes < topk, other=-1, cache_modifier=".cg").to(tl.int64)
    valid = (ids >= 0) & (ids < experts)
    row_ptrs = (
        weights[0] + ids * weights[1][0] + rows * weights[1][2],
        scales[0] + ids * scales[1][0] + rows // SHARING * scales[1][2],
    )
    wanted = valid & (rows < hidden)
    stored = _stored(row_ptrs, wanted, groups, width, scales[1][3], BLOCK)
    await_earlier_kernels(ARCH)

    source = values_ptr + position_of(picks, slots, valid) * width, 1, valid
    gates = (valid if WEIGHTS_INPUT else tl.load(picks[1] + slots, valid, other=0)).to(tl.float32)
    partial = _group_sums(stored, source, groups, width, BLOCK, POWER_OF_TWO, ARCH)
    for step in tl.range(1, tl.cdiv(width, K), num_stages=1):
        here = step * (K // GROUP) + groups
        following = _stored(row_ptrs, wanted, here, width, scales[1][3], BLOCK)
        partial += _group_sums(following, source, here, width, BLOCK, POWER_OF_TWO, ARCH)
    if bias[0] is not None:
        biases = tl.load(bias[0] + ids * bias[1][0] + rows * bias[1][2], wanted & (groups == 0), other=0)
        partial += biases.to(tl.float32)
    sums = tl.sum((partial * gates).reshape(PICKS * K // GROUP, N), axis=0)
    store_token(sums * scale, out, token, (first + tl.arange(0, N)).to(tl.int64), hidden, ARCH)
