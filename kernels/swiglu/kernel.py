"""SwiGLU's kernels.

They number the outputs across rows, and so waste no lanes whatever the row length. HALF tells the form.

In gpt-oss's form it is None, and output i comes from inputs 2i and 2i+1. A pair is read as one integer: splitting a
tile of floats would take a trip through shared memory. In the plain form HALF is the length of an output row, by which
a gate lies before its linear term. As a constant it is quick to divide by, and shows Triton how wide a load may be.
"""

import triton
import triton.language as tl

from tiletune.kernels.shared.floats import largest, narrow, narrow_pairs, widen_pairs, widen_singly
from tiletune.kernels.shared.hardware import await_earlier_kernels
from tiletune.kernels.swiglu.activation import apply_limit, quick_limit, quick_sigmoid


@triton.jit
def _as_pairs(pointer: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
    return pointer.to(tl.pointer_type(tl.int64 if BITS == 32 else tl.int32 if BITS == 16 else tl.int16))


@triton.jit
def _gate_offsets(first: tl.tensor, targets: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Where the gates of the outputs `first + targets` lie. Only `first` needs a division in 64 bits."""
    columns = (first % HALF).to(tl.int32 if HALF < 2**29 else tl.int64) + targets
    offsets = first // HALF * HALF * 2 + (columns + columns // HALF * HALF)
    # Tiles and rows both start at multiples of RUN. Triton 3.6 does not work that out, and would load singly.
    RUN: tl.constexpr = 16 if HALF % 16 == 0 else HALF & -HALF
    return tl.max_contiguous(tl.multiple_of(offsets, RUN), RUN)


@triton.jit
def _routed_size(rows_ptr: tl.tensor, size: tl.tensor, columns: tl.tensor) -> tl.tensor:
    if rows_ptr is not None:
        size = tl.minimum(tl.load(rows_ptr).to(tl.int64) * columns, size)
    return size


@triton.jit
def _tiles(
    a_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    input_scale_ptr: tl.tensor,
    expected_ptr: tl.tensor,
    actual_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    INPUT: tl.constexpr,
    OUTPUT: tl.constexpr,
    SATURATE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    EVICTION: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One program's share, which starts at output `first`. `count` is None if all its tiles are whole.

    `out_ptr` points at that output, and in gpt-oss's form `a_ptr` at its pair.
    """
    if input_scale_ptr is not None:
        input_scale = tl.load(input_scale_ptr)
    if expected_ptr is not None:
        output_scale = 1 / tl.load(expected_ptr)
    peak, checksum = 0.0, 0
    for step in tl.range(STEPS, num_stages=STAGES):
        targets = step * BLOCK + tl.arange(0, BLOCK)
        inside = None if count is None else targets < count
        if HALF is None:
            gate, linear = widen_pairs(tl.load(a_ptr + targets, mask=inside, eviction_policy=EVICTION), INPUT, ARCH)
        else:
            gate_ptrs = a_ptr + _gate_offsets(first, targets, HALF)
            gate = widen_singly(tl.load(gate_ptrs, mask=inside, eviction_policy=EVICTION), INPUT, ARCH)
            linear = widen_singly(tl.load(gate_ptrs + HALF, mask=inside, eviction_policy=EVICTION), INPUT, ARCH)
        if input_scale_ptr is not None:
            gate, linear = gate * input_scale, linear * input_scale
        gate, linear = apply_limit(gate, linear, limit)
        y = gate * quick_sigmoid(gate, alpha, ARCH) * (linear + 1 if HALF is None else linear)
        stored = y if expected_ptr is None else y * output_scale
        if SATURATE:
            stored = tl.clamp(stored, -largest(OUTPUT), largest(OUTPUT), propagate_nan=tl.PropagateNan.ALL)
        bits = narrow(stored, OUTPUT, ARCH)
        tl.store(out_ptr.to(tl.pointer_type(bits.dtype)) + targets, bits, mask=inside)
        y = y if count is None else tl.where(inside, y, 0.0)
        if actual_ptr is not None:
            # `tl.max` skips NaN, unless there is nothing else.
            tile_peak = tl.max(tl.abs(y), axis=0)
            peak = tl.where(tile_peak > peak, tile_peak, peak)
        if checksum_ptr is not None:
            checksum ^= tl.xor_sum(y.to(tl.int32, bitcast=True), axis=0)

    # Neither atomic depends on the order, so every run gives the same bits.
    if actual_ptr is not None:
        # Floats that are not negative have the order of their bits.
        scale = (tl.div_rn(peak, largest(OUTPUT)) + 1e-30).to(tl.int32, bitcast=True)
        tl.atomic_max(actual_ptr.to(tl.pointer_type(tl.int32)), scale, sem="relaxed")
    if checksum_ptr is not None:
        tl.atomic_xor(checksum_ptr.to(tl.pointer_type(tl.int32)), checksum, sem="relaxed")


@triton.jit
def swiglu_forward(
    a_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    input_scale_ptr: tl.tensor,
    expected_ptr: tl.tensor,
    actual_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    INPUT: tl.constexpr,
    OUTPUT: tl.constexpr,
    SATURATE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    EVICTION: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_earlier_kernels(ARCH)
    first = tl.program_id(0).to(tl.int64) * (BLOCK * STEPS)
    left = _routed_size(rows_ptr, size, columns) - first
    if HALF is None:
        a_ptr = _as_pairs(a_ptr) + first
    out_ptr += first
    # Without a mask, loads are wide whatever the size.
    if left >= BLOCK * STEPS:
        _tiles(
            a_ptr, out_ptr, first, None, alpha, limit, input_scale_ptr, expected_ptr, actual_ptr, checksum_ptr,
            INPUT, OUTPUT, SATURATE, HALF, BLOCK, STEPS, STAGES, EVICTION, ARCH,
        )  # fmt: skip
    elif left >= 0:  # With no row routed, the first program still raises the actual scale above zero.
        count = left.to(tl.int32)
        _tiles(
            a_ptr, out_ptr, first, count, alpha, limit, input_scale_ptr, expected_ptr, actual_ptr, checksum_ptr,
            INPUT, OUTPUT, SATURATE, HALF, BLOCK, STEPS, 1, EVICTION, ARCH,
        )  # fmt: skip


@triton.jit
def _gradients(
    pointers: tl.tuple,
    first: tl.tensor,
    counts: tl.tuple,
    numbers: tl.tuple,
    FORMAT: tl.constexpr,
    SATURATE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """For the outputs from `first` on. `counts` says how many are routed and how many exist, or is None for all.

    `numbers` has alpha, the limit, and pointers to the input's scale and to the expected one.
    """
    a_ptr, out_grad_ptr, a_grad_ptr = pointers
    targets = tl.arange(0, BLOCK)
    routed = None if counts is None else targets < counts[0]
    inside = None if counts is None else targets < counts[1]
    if HALF is None:
        raw_gate, raw_linear = widen_pairs(tl.load(_as_pairs(a_ptr) + first + targets, mask=routed), FORMAT, ARCH)
    else:
        gates = _gate_offsets(first, targets, HALF)
        raw_gate = widen_singly(tl.load(a_ptr + gates, mask=routed), FORMAT, ARCH)
        raw_linear = widen_singly(tl.load(a_ptr + gates + HALF, mask=routed), FORMAT, ARCH)
    # A thread loads as many gradients as pairs. Twice as many would be regrouped through shared memory.
    RUN: tl.constexpr = (64 if HALF is None else 128) // a_ptr.dtype.element_ty.primitive_bitwidth
    grad = widen_singly(tl.load(tl.max_contiguous(out_grad_ptr + first + targets, RUN), mask=routed), FORMAT, ARCH)
    input_scale = 1.0 if numbers[2] is None else tl.load(numbers[2])
    expected = 1.0 if numbers[3] is None else tl.load(numbers[3])

    raw_gate, raw_linear = raw_gate * input_scale, raw_linear * input_scale
    gate, linear = quick_limit(raw_gate, raw_linear, numbers[1], ARCH)
    share = quick_sigmoid(gate, numbers[0], ARCH)
    gated = gate * share
    if HALF is None:
        linear += 1
    if SATURATE:
        grad = tl.where(tl.abs(gated * linear) <= largest(FORMAT) * tl.abs(expected), grad, 0.0)
    grad *= input_scale / expected
    gate_grad = grad * linear * (share + gated * (numbers[0] - numbers[0] * share))
    linear_grad = grad * gated
    if numbers[1] is not None:
        gate_grad = tl.where(raw_gate <= numbers[1], gate_grad, 0.0)
        linear_grad = tl.where(tl.abs(raw_linear) <= numbers[1], linear_grad, 0.0)

    if counts is not None:
        gate_grad, linear_grad = tl.where(routed, gate_grad, 0.0), tl.where(routed, linear_grad, 0.0)
    if HALF is None:
        both = narrow_pairs(gate_grad, linear_grad, FORMAT, ARCH)
        tl.store(_as_pairs(a_grad_ptr) + first + targets, both, mask=inside)
    else:
        gate_bits, linear_bits = narrow(gate_grad, FORMAT, ARCH), narrow(linear_grad, FORMAT, ARCH)
        gate_ptrs = a_grad_ptr.to(tl.pointer_type(gate_bits.dtype)) + gates
        tl.store(gate_ptrs, gate_bits, mask=inside)
        tl.store(gate_ptrs + HALF, linear_bits, mask=inside)


@triton.jit
def swiglu_backward(
    a_ptr: tl.tensor,
    out_grad_ptr: tl.tensor,
    a_grad_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    input_scale_ptr: tl.tensor,
    expected_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    SATURATE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_earlier_kernels(ARCH)
    first = tl.program_id(0).to(tl.int64) * BLOCK
    routed = _routed_size(rows_ptr, size, columns) - first
    pointers = a_ptr, out_grad_ptr, a_grad_ptr
    if routed >= BLOCK:
        _gradients(
            pointers, first, None, (alpha, limit, input_scale_ptr, expected_ptr), FORMAT, SATURATE, HALF, BLOCK, ARCH
        )
    else:
        _gradients(
            pointers, first, (routed, size - first), (alpha, limit, input_scale_ptr, expected_ptr),
            FORMAT, SATURATE, HALF, BLOCK, ARCH,
        )  # fmt: skip
