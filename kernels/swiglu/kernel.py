"""The SwiGLU kernel and its launcher."""

import torch
import triton
import triton.language as tl

from tiletune.core.values import Config
from tiletune.kernels.common import ceil_div


@triton.jit
def _swiglu(
    a_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    # Output i comes from inputs 2i and 2i+1 whatever the row length, so the kernel is flat and wastes no lanes.
    if rows_ptr is not None:
        size = tl.minimum(tl.load(rows_ptr).to(tl.int64), size // columns) * columns
    # A pair is read as one integer: splitting a tile of floats would take a trip through shared memory.
    DTYPE: tl.constexpr = a_ptr.dtype.element_ty
    HALF: tl.constexpr = tl.int32 if DTYPE.is_fp32() else tl.int16
    pairs_ptr = a_ptr.to(tl.pointer_type(tl.int64 if DTYPE.is_fp32() else tl.int32))
    first = tl.program_id(0).to(tl.int64) * (BLOCK * STEPS)
    for step in tl.range(STEPS, num_stages=STAGES):
        targets = first + step * BLOCK + tl.arange(0, BLOCK)
        pairs = tl.load(pairs_ptr + targets, mask=targets < size, eviction_policy=EVICTION)
        gate = pairs.to(HALF).to(DTYPE, bitcast=True).to(tl.float32)
        linear = (pairs >> DTYPE.primitive_bitwidth).to(HALF).to(DTYPE, bitcast=True).to(tl.float32)
        if limit is not None:
            gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
            linear = tl.clamp(linear, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        result = gate / (1 + tl.exp(-alpha * gate)) * (linear + 1)
        tl.store(out_ptr + targets, result.to(DTYPE), mask=targets < size)


def launch_swiglu(
    config: Config, a: torch.Tensor, alpha: float, limit: float | None, rows: torch.Tensor | None = None
) -> torch.Tensor:
    """`a` is contiguous, aligned to a pair and not empty. `rows` holds the number of rows to compute."""
    columns = a.shape[-1] // 2
    out = a.new_empty((*a.shape[:-1], columns))
    size = out.numel()
    _swiglu[(ceil_div(size, config["BLOCK"] * config["STEPS"]),)](
        a,
        out,
        rows,
        size,
        columns,
        alpha,
        limit,
        BLOCK=config["BLOCK"],
        STEPS=config["STEPS"],
        STAGES=config["num_stages"],
        EVICTION="evict_first" if config["STREAM"] else "",
        num_warps=config["num_warps"],
        enable_fp_fusion=True,
    )
    return out
