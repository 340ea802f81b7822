"""The public block-sparse operator."""

import torch

from tiletune.client.runtime import launch
from tiletune.core.values import Config, Shape
from tiletune.kernels.blocksparse.launcher import output_shape, product_sizes
from tiletune.kernels.blocksparse.plan import BLOCKS, MODES, Plan
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE
from tiletune.kernels.common import DTYPE_NAMES, check_input, check_launchable, check_same_device, on_device_of
from tiletune.kernels.registered import wants_gradient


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
        if block not in BLOCKS:
            raise ValueError(f"block must be one of {BLOCKS}, not {block!r}")
        layout = torch.as_tensor(layout, device="cpu")
        if layout.ndim != 3:
            raise ValueError(f"layout must have shape [heads, rows, columns], not {tuple(layout.shape)}")
        if ((layout != 0) & (layout != 1)).any():
            raise ValueError("layout must hold only 0 and 1")
        transposes = bool(trans_a), bool(trans_b), bool(trans_c)
        self._plan = Plan.build((layout != 0).contiguous(), int(block), mode, torch.device(device), transposes)

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None, *, config: Config | None = None
    ) -> torch.Tensor:
        plan = self._plan
        self._check_operand("a", a, a, plan.mode == "dsd")
        self._check_operand("b", b, a, plan.mode == "dds")
        shape = self._shape(a, b)
        if out is None:
            out = a.new_empty(output_shape(plan, a, b))
        else:
            self._check_out(out, a, b)
        if out.numel() == 0 or a.numel() == 0 or b.numel() == 0:
            return out.zero_()
        with on_device_of(a):
            launch(BLOCKSPARSE, shape, a.device, config, plan, a, b, shape["tf32"], out)
        return out

    def _shape(self, a: torch.Tensor, b: torch.Tensor) -> Shape:
        plan = self._plan
        m, k, right_k, n = product_sizes(plan, a, b)
        if k != right_k:
            raise ValueError(f"a has K = {k} but b has K = {right_k}, after their transposes")
        heads, rows, columns = plan.layout.shape
        result, covered = (n, m) if plan.trans_c else (m, n), (rows * plan.block, columns * plan.block)
        if plan.mode == "sdd" and result != covered:
            raise ValueError(f"the product has shape {result}, but the layout covers {covered}")
        return {
            "mode": plan.mode,
            "block": plan.block,
            "m": m,
            "n": n,
            "k": k,
            "density": plan.nnz / max(heads * rows * columns, 1),
            "dtype": DTYPE_NAMES[a.dtype],
            "batch": a.shape[0] * heads,
            "trans_a": plan.trans_a,
            "trans_b": plan.trans_b,
            "trans_c": plan.trans_c,
            "tf32": a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        }

    def _check_operand(self, name: str, tensor: torch.Tensor, a: torch.Tensor, sparse: bool) -> None:
        plan = self._plan
        self._check_like(name, tensor, a)
        if sparse and tensor.shape[1:] != (plan.nnz, plan.block, plan.block):
            expected = f"[batch, nnz = {plan.nnz}, {plan.block}, {plan.block}]"
            raise ValueError(f"{name} is sparse in {plan.mode}, so its shape must be {expected}, not {tensor.shape}")
        if not sparse and (tensor.ndim != 4 or tensor.shape[1] != plan.layout.shape[0]):
            expected = f"[batch, H = {plan.layout.shape[0]}, rows, columns]"
            raise ValueError(f"{name} is dense in {plan.mode}, so its shape must be {expected}, not {tensor.shape}")
        if tensor.shape[0] != a.shape[0]:
            raise ValueError(f"a has batch size {a.shape[0]} but {name} has {tensor.shape[0]}")

    def _check_out(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        self._check_like("out", out, a)
        if out.shape != (expected := output_shape(self._plan, a, b)):
            raise ValueError(f"out must have shape {expected}, not {tuple(out.shape)}")
        repeats = any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True))
        if out.numel() and (repeats or _overlap(out, a) or _overlap(out, b)):
            raise ValueError("out must not share memory with a, b or itself")

    def _check_like(self, name: str, tensor: torch.Tensor, a: torch.Tensor) -> None:
        check_input(name, tensor)
        if wants_gradient(tensor):
            raise NotImplementedError(
                f"{name} requires a gradient, but this kernel is forward-only; detach it or use torch.no_grad()"
            )
        check_launchable(name, tensor)
        check_same_device(name, tensor, self._plan.entries.device)
        if tensor.dtype != a.dtype:
            raise ValueError(f"a has dtype {a.dtype} but {name} has dtype {tensor.dtype}")


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    return other.numel() > 0 and one.data_ptr() < _end(other) and other.data_ptr() < _end(one)


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
