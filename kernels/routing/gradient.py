"""Routing's backward pass, from the gates to the logits."""

import torch
import triton
import triton.language as tl

from tiletune.compat.direct_launch import launcher_for
from tiletune.core.sizes import ceil_div, power_of_two_from
from tiletune.kernels import helpers
from tiletune.kernels.routing.picks import live_tokens, locate, pick_experts
from tiletune.kernels.routing.request import Request
from tiletune.kernels.shared.floats import round_to
from tiletune.kernels.shared.hardware import await_earlier_kernels

LOGITS_PER_PROGRAM = 4096


@triton.jit
def _owners(positions: tl.tensor, offsets_ptr: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The expert of each position, or -1: as many as end at or before it."""
    ids = helpers.bucketize_binary_search(positions, offsets_ptr + 1, E - 1, E, 1, 0, tl.int32, True, None, None, None)
    return tl.where(positions >= 0, ids, -1)


@triton.jit(do_not_specialize=["n_tokens", "row_limit"])
def routing_backward(
    logits_ptr: tl.tensor,
    strides: tl.tuple,
    given_ptr: tl.tensor,
    n_rows_ptr: tl.tensor,
    row_limit: tl.tensor,
    n_tokens: tl.tensor,
    gates_grad_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    logits_grad_ptr: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    E_KEPT: tl.constexpr,
    K: tl.constexpr,
    K_PAD: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_earlier_kernels(ARCH)
    DTYPE: tl.constexpr = logits_ptr.dtype.element_ty
    first, n_live = tl.program_id(0) * BLOCK, live_tokens(n_rows_ptr, row_limit)
    rows, experts = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, E_PAD)[None, :]
    if WEIGHTS == "softmax_first":
        # Only picks that were kept have an incoming gradient, and the outputs name those.
        places = tl.arange(0, K_PAD)[None, :]
        positions = tl.load(positions_ptr + rows * K + places, mask=(rows < n_live) & (places < K), other=-1)
        ids = _owners(positions, offsets_ptr, E_KEPT)
        logits = tl.load(locate(logits_ptr, strides, rows, experts, E), mask=(rows < n_live) & (experts < E), other=0)
        logits = tl.where(experts < E, logits.to(tl.float32), float("-inf"))
        peak = tl.max(logits, axis=1, keep_dims=True)
        terms = tl.exp(logits - peak)
        total = tl.sum(terms, axis=1, keep_dims=True)
        picked = tl.load(locate(logits_ptr, strides, rows, ids, E), mask=ids >= 0, other=0)
        weights = tl.exp(picked.to(tl.float32) - peak) / total
    else:
        # Picks that were dropped share in the softmax too, and the outputs do not name them.
        ids, weights, places = pick_experts(
            logits_ptr, strides, given_ptr, first, n_live, E, E_PAD, E_KEPT, K, K_PAD, WEIGHTS, BLOCK, LANES, ARCH
        )
        positions = tl.load(positions_ptr + rows * K + places, mask=ids >= 0, other=-1)

    incoming = tl.load(gates_grad_ptr + positions, mask=positions >= 0, other=0).to(tl.float32)
    mean = tl.sum(tl.where(ids >= 0, weights * incoming, 0.0), axis=1, keep_dims=True)
    if WEIGHTS == "softmax_first":
        unpicked = terms * (-mean / total)
    else:
        unpicked, incoming = tl.zeros((BLOCK, E_PAD), tl.float32), incoming - mean
    if given_ptr is not None:
        # A repeated id gets the sum.
        incoming = tl.sum(tl.where(ids[:, :, None] == ids[:, None, :], incoming[:, None, :], 0.0), axis=2)
    if WEIGHTS == "softmax_first":
        incoming -= mean

    row_ptrs = logits_grad_ptr + rows.to(tl.int64) * E
    tl.store(row_ptrs + experts, round_to(unpicked, DTYPE, ARCH), mask=(rows < n_tokens) & (experts < E))
    tl.debug_barrier()  # Other threads wrote the values that these replace.
    tl.store(row_ptrs + ids, round_to(weights * incoming, DTYPE, ARCH), mask=ids >= 0)


def launch_backward(
    request: Request, gates_grad: torch.Tensor, positions: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    """There is at least one token."""
    logits, experts = request.scores, power_of_two_from(request.experts)
    logits_grad = logits.new_empty(logits.shape)
    block = max(1, min(32, LOGITS_PER_PROGRAM // max(experts, power_of_two_from(request.k) ** 2)))
    warps = 4 if experts <= LOGITS_PER_PROGRAM else 16
    arguments = *request.inputs(), gates_grad.contiguous(), positions.contiguous(), offsets.contiguous(), logits_grad
    launch = launcher_for(logits.device)
    launch(routing_backward, ceil_div(len(logits), block), arguments, request.constants(block, warps), warps)
    return logits_grad
