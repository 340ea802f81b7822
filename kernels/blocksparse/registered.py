"""Runs a product: directly, or through an operator that autograd and `torch.compile` know."""

from typing import Any

import torch

from tiletune.client.runtime import launch
from tiletune.core.values import Config, Shape
from tiletune.kernels.blocksparse.plan import Plan, gradient_plans, output_shape, product_sizes
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE
from tiletune.kernels.shared.arguments import DTYPE_NAMES, check_launchable, on_device_of
from tiletune.kernels.shared.descriptors import bind_context
from tiletune.kernels.shared.operators import config_text, eager_function, needs_autograd, needs_operator, read_config

_PLAN = (
    "str mode, bool trans_a, bool trans_b, bool trans_c, SymInt block, SymInt heads, SymInt rows, SymInt columns, "
    "SymInt nnz, str pattern, Tensor tables, SymInt[] spans"
)


def multiply(plan: Plan, a: torch.Tensor, b: torch.Tensor, config: Config | None = None) -> torch.Tensor:
    out: torch.Tensor
    if needs_operator(a) or needs_operator(b):
        out = _product(a, b, config_text(config), *plan[:-1])
    elif needs_autograd(a) or needs_autograd(b):
        out = _eager_product(a, b, config, *plan[:-1])
    else:
        out = multiply_into(None, plan, a, b, config)
    return out


def multiply_into(
    out: torch.Tensor | None, plan: Plan, a: torch.Tensor, b: torch.Tensor, config: Config | None
) -> torch.Tensor:
    check_launchable("a", a)
    if out is None:
        out = a.new_empty(output_shape(plan, a, b))
    if out.numel() == 0 or a.numel() == 0 or b.numel() == 0:
        return out.zero_()
    shape = shape_of(plan, a, b)
    with on_device_of(a):
        bind_context(a)
        launch(BLOCKSPARSE, shape, a.device, config, plan, a, b, shape["tf32"], out)
    return out


def shape_of(plan: Plan, a: torch.Tensor, b: torch.Tensor) -> Shape:
    m, k, _, n = product_sizes(plan, a, b)
    return {
        "mode": plan.mode,
        "block": plan.block,
        "m": m,
        "n": n,
        "k": k,
        "density": plan.nnz / (plan.heads * plan.rows * plan.columns),
        "dtype": DTYPE_NAMES[a.dtype],
        "batch": a.shape[0] * plan.heads,
        "trans_a": plan.trans_a,
        "trans_b": plan.trans_b,
        "trans_c": plan.trans_c,
        "tf32": a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        "pattern": plan.pattern,
    }


def _run(a: torch.Tensor, b: torch.Tensor, config: str | None, *plan: Any) -> torch.Tensor:
    return multiply_into(None, Plan(*plan), a, b, read_config(config))


def _fake(a: torch.Tensor, b: torch.Tensor, config: str | None, *plan: Any) -> torch.Tensor:
    return a.new_empty(output_shape(Plan(*plan), a, b))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, _, *fields = inputs
    plan, (for_a, for_b) = Plan(*fields), ctx.needs_input_grad[:2]
    ctx.plan = plan
    ctx.save_for_backward(a if for_b else None, b if for_a else None)


def _differentiate(ctx: Any, out_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (a, b), (for_a, for_b) = ctx.saved_tensors, gradient_plans(ctx.plan)
    a_grad = None if b is None else multiply(for_a, out_grad, b)
    b_grad = None if a is None else multiply(for_b, a, out_grad)
    return a_grad, b_grad, *[None] * (len(ctx.needs_input_grad) - 2)


_product = torch.library.custom_op(
    "tiletune::blocksparse", _run, mutates_args=(), schema=f"(Tensor a, Tensor b, str? config, {_PLAN}) -> Tensor"
)
_product.register_fake(_fake)
_product.register_autograd(_differentiate, setup_context=_remember)
_eager_product = eager_function(
    "BlockSparse", lambda a, b, config, *plan: multiply_into(None, Plan(*plan), a, b, config), _remember, _differentiate
)
