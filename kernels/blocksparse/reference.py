"""Block-sparse products through dense PyTorch, in float64."""

import torch

from tiletune.kernels.blocksparse.plan import Plan


def product_fp64(plan: Plan, a: torch.Tensor, b: torch.Tensor, tf32: bool = False) -> torch.Tensor:
    layout = plan.layout.to(a.device)
    a = to_dense(a.double(), layout) if plan.mode == "dsd" else a.double()
    b = to_dense(b.double(), layout) if plan.mode == "dds" else b.double()
    product = (a.mT if plan.trans_a else a) @ (b.mT if plan.trans_b else b)
    product = product.mT if plan.trans_c else product
    return _as_blocks(product, plan.block)[:, layout] if plan.mode == "sdd" else product


def to_dense(sparse: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
    (batch, _, block, _), (heads, rows, columns) = sparse.shape, layout.shape
    dense = sparse.new_zeros(batch, heads, rows * block, columns * block)
    _as_blocks(dense, block)[:, layout] = sparse
    return dense


def _as_blocks(dense: torch.Tensor, block: int) -> torch.Tensor:
    """A view as [batch, head, block row, block column, block, block]."""
    return torch.unflatten(torch.unflatten(dense, 3, (-1, block)), 2, (-1, block)).transpose(3, 4)
