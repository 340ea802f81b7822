"""Maps every mode and transpose onto the two kernels, by views alone."""

import torch

from tiletune.client.probe import interpreting
from tiletune.core.values import Config
from tiletune.kernels.blocksparse.kernel import sampled_product, sparse_times_dense
from tiletune.kernels.blocksparse.plan import Plan
from tiletune.kernels.common import ceil_div


def launch_product(
    config: Config, plan: Plan, a: torch.Tensor, b: torch.Tensor, tf32: bool, out: torch.Tensor | None = None
) -> torch.Tensor:
    """No size is zero."""
    if out is None:
        out = a.new_empty(output_shape(plan, a, b))
    left, right, result = a.mT if plan.trans_a else a, b.mT if plan.trans_b else b, out
    # (AB)ᵀ = BᵀAᵀ turns dds into dsd, and computes a transposed sdd in its stored form.
    if plan.mode == "dds" or (plan.mode == "sdd" and plan.trans_c):
        left, right = right.mT, left.mT
    if plan.mode != "sdd" and plan.trans_c != (plan.mode == "dds"):
        result = out.mT

    options = {
        **config,
        "BLOCK": plan.block,
        # The interpreter's bf16 product is wrong.
        "PRECISION": "upcast"
        if a.is_cpu and a.dtype == torch.bfloat16 and interpreting()
        else "tf32"
        if tf32
        else "ieee",
        "enable_fp_fusion": True,
    }
    if plan.mode == "sdd":
        kernel, tasks = sampled_product, plan.tasks[config["TILE_N"] // plan.block]
        free, tile, programs_per_task = left.shape[3], config["TILE_K"], 1
    else:
        kernel, tasks = sparse_times_dense, plan.tasks[0]
        free, tile = right.shape[3], config["TILE_N"]
        programs_per_task = ceil_div(free, tile)
    kernel[(a.shape[0] * tasks.shape[0] * programs_per_task,)](
        *(left, right, result, tasks, plan.entries, tasks.shape[0], free),
        *(left.stride(), right.stride(), result.stride()),
        RAGGED=free % tile != 0,
        **options,
    )
    return out


def product_sizes(plan: Plan, a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int, int]:
    """M and K of the left operand, then K and N of the right one, after their transposes."""
    sparse = (plan.layout.shape[1] * plan.block, plan.layout.shape[2] * plan.block)
    left = sparse if plan.mode == "dsd" else (a.shape[2], a.shape[3])
    right = sparse if plan.mode == "dds" else (b.shape[2], b.shape[3])
    return left[plan.trans_a], left[not plan.trans_a], right[plan.trans_b], right[not plan.trans_b]


def output_shape(plan: Plan, a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int, int]:
    if plan.mode == "sdd":
        return a.shape[0], plan.nnz, plan.block, plan.block
    m, _, _, n = product_sizes(plan, a, b)
    return (a.shape[0], plan.layout.shape[0], n, m) if plan.trans_c else (a.shape[0], plan.layout.shape[0], m, n)
