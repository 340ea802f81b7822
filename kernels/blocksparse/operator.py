"""The public block-sparse operator."""

import torch

from tiletune.core.values import Config
from tiletune.kernels.blocksparse.layouts import checked_layout, pattern_of
from tiletune.kernels.blocksparse.plan import MODES, checked_block, make_plan, output_shape, product_sizes
from tiletune.kernels.blocksparse.registered import multiply, multiply_into
from tiletune.kernels.shared.arguments import check_input, check_same_device
from tiletune.kernels.shared.operators import needs_autograd, needs_operator


class matmul:
    """A product whose result (`sdd`), left operand (`dsd`) or right operand (`dds`) is block-sparse.

    `layout` [heads, rows, columns] describes the sparse tensor as stored, which is [batch, nnz, block, block].
    Dense tensors are [batch, heads, rows, columns].
    """

    def __init__(
        self,
        layout: torch.Tensor,
        block: int,
        mode: str,
        device: torch.device | str | int,
        trans_a: bool = False,
        trans_b: bool = False,
        trans_c: bool = False,
    ) -> None:
        if mode not in MODES:
            raise NotImplementedError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
        block, layout = checked_block(block), checked_layout(layout)
        transposes = bool(trans_a), bool(trans_b), bool(trans_c)
        self._plan = make_plan(layout, pattern_of(layout), block, mode, torch.device(device), transposes)

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None, *, config: Config | None = None
    ) -> torch.Tensor:
        plan = self._plan
        self._check_operand("a", a, a, plan.mode == "dsd")
        self._check_operand("b", b, a, plan.mode == "dds")
        self._check_sizes(a, b)
        if out is None:
            return multiply(plan, a, b, config)
        self._check_out(out, a, b)
        if any(needs_operator(each) or needs_autograd(each) for each in (a, b, out)):
            return out.copy_(multiply(plan, a, b, config))
        # Autograd must learn of the write, in case it saved `out` for another operation.
        torch.autograd.graph.increment_version(out)
        return multiply_into(out, plan, a, b, config)

    def _check_sizes(self, a: torch.Tensor, b: torch.Tensor) -> None:
        plan = self._plan
        m, k, right_k, n = product_sizes(plan, a, b)
        if k != right_k:
            raise ValueError(f"a has K = {k} but b has K = {right_k}, after their transposes")
        result, covered = (n, m) if plan.trans_c else (m, n), (plan.rows * plan.block, plan.columns * plan.block)
        if plan.mode == "sdd" and result != covered:
            raise ValueError(f"the product has shape {result}, but the layout covers {covered}")

    def _check_operand(self, name: str, tensor: torch.Tensor, a: torch.Tensor, sparse: bool) -> None:
        plan = self._plan
        self._check_like(name, tensor, a)
        if sparse and tensor.shape[1:] != (plan.nnz, plan.block, plan.block):
            expected = f"[batch, nnz = {plan.nnz}, {plan.block}, {plan.block}]"
            raise ValueError(f"{name} is sparse in {plan.mode}, so its shape must be {expected}, not {tensor.shape}")
        if not sparse and (tensor.ndim != 4 or tensor.shape[1] != plan.heads):
            expected = f"[batch, H = {plan.heads}, rows, columns]"
            raise ValueError(f"{name} is dense in {plan.mode}, so its shape must be {expected}, not {tensor.shape}")
        if tensor.shape[0] != a.shape[0]:
            raise ValueError(f"a has batch size {a.shape[0]} but {name} has {tensor.shape[0]}")

    def _check_out(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        self._check_like("out", out, a)
        if out.shape != (expected := output_shape(self._plan, a, b)):
            raise ValueError(f"out must have shape {expected}, not {tuple(out.shape)}")
        if not any(needs_operator(each) for each in (a, b, out)) and out.numel() and _shares_memory(out, a, b):
            raise ValueError("out must not share memory with a, b or itself")

    def _check_like(self, name: str, tensor: torch.Tensor, a: torch.Tensor) -> None:
        check_input(name, tensor)
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}; `from_bsr` converts a BSR tensor")
        check_same_device(name, tensor, self._plan.tables.device)
        if tensor.dtype != a.dtype:
            raise ValueError(f"a has dtype {a.dtype} but {name} has dtype {tensor.dtype}")


def _shares_memory(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return _overlap(out, a) or _overlap(out, b)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    return other.numel() > 0 and one.data_ptr() < _end(other) and other.data_ptr() < _end(one)


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
