"""Block-sparse products through dense PyTorch, in float64."""

import torch

from tiletune.kernels.blocksparse.conversions import from_dense, to_dense
from tiletune.kernels.blocksparse.plan import Plan


def product_fp64(plan: Plan, a: torch.Tensor, b: torch.Tensor, tf32: bool = False) -> torch.Tensor:
    assert plan.layout is not None
    a = to_dense(a.double(), plan.layout) if plan.mode == "dsd" else a.double()
    b = to_dense(b.double(), plan.layout) if plan.mode == "dds" else b.double()
    product = (a.mT if plan.trans_a else a) @ (b.mT if plan.trans_b else b)
    product = product.mT if plan.trans_c else product
    return from_dense(product, plan.layout, plan.block) if plan.mode == "sdd" else product
