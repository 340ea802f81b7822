"""Converts between the sparse form and dense or torch BSR tensors."""

import torch

from tiletune.kernels.blocksparse.layouts import checked_layout
from tiletune.kernels.blocksparse.plan import checked_block


def to_dense(sparse: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
    """Maps [batch, nnz, block, block] to [batch, heads, rows, columns], with zeros outside the layout."""
    layout = _layout_of(sparse, layout)
    (batch, _, block, _), (heads, rows, columns) = sparse.shape, layout.shape
    dense = sparse.new_zeros(batch, heads, rows * block, columns * block)
    _as_blocks(dense, layout, block)[:, layout] = sparse
    return dense


def from_dense(dense: torch.Tensor, layout: torch.Tensor, block: int) -> torch.Tensor:
    """The blocks of [batch, heads, rows, columns] that the layout lists. The others are dropped."""
    layout, block = checked_layout(layout), checked_block(block)
    _check_strided("dense", dense)
    heads, rows, columns = layout.shape
    if dense.shape[1:] != (heads, rows * block, columns * block):
        expected = f"[batch, {heads}, {rows * block}, {columns * block}]"
        raise ValueError(f"dense must have shape {expected} for this layout, not {tuple(dense.shape)}")
    return _as_blocks(dense, layout, block)[:, layout].contiguous()


def to_bsr(sparse: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
    """A BSR tensor [batch, heads, rows, columns]. torch needs the same number of blocks in every head."""
    layout = _layout_of(sparse, layout)
    (batch, nnz, block, _), (heads, rows, columns) = sparse.shape, layout.shape
    if len(counts := layout.sum((1, 2)).unique().tolist()) > 1:
        raise ValueError(
            f"a BSR tensor needs as many blocks in every head, but layout has from {counts[0]} to {counts[-1]}; "
            "convert one head at a time"
        )
    per_head = nnz // max(heads, 1)
    row_starts = torch.nn.functional.pad(layout.sum(2).cumsum(1), (1, 0))
    indices = row_starts, layout.nonzero()[:, 2].reshape(heads, per_head)
    row_starts, block_columns = (each.to(sparse.device).repeat(batch, 1, 1) for each in indices)
    values = sparse.contiguous().view(batch, heads, per_head, block, block)
    size = batch, heads, rows * block, columns * block
    return torch.sparse_bsr_tensor(
        row_starts, block_columns, values, size, device=sparse.device, check_invariants=False
    )


def from_bsr(bsr: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sparse tensor and the layout of a BSR tensor [batch, heads, rows, columns], or its last two or three."""
    if not isinstance(bsr, torch.Tensor) or bsr.layout != torch.sparse_bsr:
        raise TypeError(f"bsr must be a torch.sparse_bsr tensor, not {getattr(bsr, 'layout', type(bsr).__name__)}")
    if bsr.ndim > 4 or bsr.dense_dim():
        raise ValueError(f"bsr may have two batch dimensions and no dense ones, but has shape {tuple(bsr.shape)}")
    values = bsr.values()
    per_head, block, width = values.shape[-3:]
    if block != width:
        raise ValueError(f"bsr must have square blocks, not {block} x {width}")
    checked_block(block)
    batch, heads = (1, 1, *bsr.shape[:-2])[-2:]
    rows, columns = (size // block for size in bsr.shape[-2:])
    lengths = bsr.crow_indices().cpu().diff().flatten().long()
    cells = torch.repeat_interleave(lengths) * columns + bsr.col_indices().cpu().flatten()
    layouts = torch.zeros(max(batch, 1), heads, rows, columns, dtype=torch.bool, device="cpu")
    layouts.view(-1)[cells] = True
    if (cells.diff() <= 0).any():
        raise ValueError("bsr must list each row's blocks once, by ascending column")
    if (layouts != layouts[0]).any():
        raise ValueError("bsr must have the same layout in every batch; convert one batch at a time")
    return values.reshape(batch, heads * per_head, block, block), layouts[0]


def _layout_of(sparse: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
    layout = checked_layout(layout)
    _check_strided("sparse", sparse)
    nnz = int(layout.sum())
    if sparse.ndim != 4 or sparse.shape[1:3] != (nnz, sparse.shape[3]):
        raise ValueError(f"sparse must have shape [batch, nnz = {nnz}, block, block], not {tuple(sparse.shape)}")
    return layout


def _check_strided(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be an ordinary tensor, not {getattr(tensor, 'layout', type(tensor).__name__)}")


def _as_blocks(dense: torch.Tensor, layout: torch.Tensor, block: int) -> torch.Tensor:
    """A view as [batch, head, block row, block column, block, block]."""
    _, rows, columns = layout.shape
    return torch.unflatten(torch.unflatten(dense, 3, (columns, block)), 2, (rows, block)).transpose(3, 4)
