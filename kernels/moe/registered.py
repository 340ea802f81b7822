"""Runs a request: directly, or through an operator that autograd and `torch.compile` know."""

from typing import Any

import torch

from tiletune.client.runtime import launch
from tiletune.compat.launch_plans import LaunchPlans
from tiletune.core.spaces.moe_tilings import UNQUANTISED
from tiletune.core.values import Config
from tiletune.kernels.moe.gradient import gradients
from tiletune.kernels.moe.quantised.launcher import lacking_hardware
from tiletune.kernels.moe.request import TENSORS, Request
from tiletune.kernels.moe.tuning import MOE
from tiletune.kernels.shared.arguments import check_launchable, on_device_of
from tiletune.kernels.shared.descriptors import bind_context
from tiletune.kernels.shared.operators import (
    config_text,
    eager_function,
    needs_autograd,
    needs_operator,
    read_config,
    wants_gradient,
)

_REQUEST = (
    "Tensor x, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? b1, Tensor? b2, Tensor? expert_map, "
    "Tensor? w1_scale, Tensor? w2_scale, str activation, float alpha, float? limit, bool interleaved, "
    "bool weights_on_input, float scale, float local_share, str weights, int block, bool power_of_two_scales"
)
_PLANS = LaunchPlans()


def run_experts(request: Request, out: torch.Tensor | None, config: Config | None) -> torch.Tensor:
    result: torch.Tensor
    tensors = request.tensors() if out is None else [*request.tensors(), out]
    if out is request.x and any(wants_gradient(each) for each in tensors):
        request = request._replace(x=out.clone())  # The backward pass reads it.
    if any(needs_operator(each) for each in tensors):
        result = _fused_experts(*request, config_text(config))
    elif any(needs_autograd(each) for each in tensors):
        result = _eager_fused_experts(*request, config_text(config))
    elif out is None or not _can_write_directly(request, out):
        result = _run(request, None, config)
    else:
        torch.autograd.graph.increment_version(out)
        return _run(request, out, config)
    return result if out is None else out.copy_(result)


def _can_write_directly(request: Request, out: torch.Tensor) -> bool:
    """A token's row of x has been read by the time that it is written. Any other overlap needs a copy."""
    x, *others = request.tensors()
    if not (out.data_ptr() == x.data_ptr() and out.stride() == x.stride()):
        others.append(x)
    storage = out.untyped_storage().data_ptr()
    has_own_rows = out.stride(1) == 1 and out.stride(0) >= out.shape[1]
    return has_own_rows and all(each.untyped_storage().data_ptr() != storage for each in others)


def _run(request: Request, out: torch.Tensor | None, config: Config | None) -> torch.Tensor:
    x, runs = request.x, request.runs()
    check_launchable("x", x)
    out = x.new_empty(x.shape) if out is None else out
    with on_device_of(x):
        if cause := lacking_hardware(request.weights, x.device):
            raise ValueError(cause)
        bind_context(x)
        for run in runs:
            part, rows = (request, out) if len(runs) == 1 else (request.of_tokens(run), out[run])
            launch(MOE, part.shape(), x.device, config, part, rows, launcher=_launch_by_plan)
    return out


def _launch_by_plan(config: Config, request: Request, out: torch.Tensor) -> None:
    """The launcher's Python takes longer than a decoding step's kernels."""
    fields: tuple[Any, ...] = request
    apart = None if out.data_ptr() == request.x.data_ptr() else out
    options, tensors = (*config.items(), *fields[TENSORS:]), (apart, *fields[:TENSORS])
    _PLANS.run(lambda: MOE.launch(config, request, out), options, tensors)


def _run_arguments(*arguments: Any) -> torch.Tensor:
    return _run(Request(*arguments[:-1]), None, read_config(arguments[-1]))


_fused_experts = torch.library.custom_op(
    "tiletune::fused_experts", _run_arguments, mutates_args=(), schema=f"({_REQUEST}, str? config) -> Tensor"
)
_fused_experts.register_fake(lambda x, *_: x.new_empty(x.shape))


@torch.library.custom_op(
    "tiletune::fused_experts_backward",
    mutates_args=(),
    schema=f"(Tensor out_grad, bool[] wanted, {_REQUEST}) -> Tensor[]",
)
def _backward(out_grad: torch.Tensor, wanted: list[bool], *arguments: Any) -> list[torch.Tensor]:
    request = Request(*arguments)
    if request.weights != UNQUANTISED:
        raise NotImplementedError(f"experts with {request.weights} weights have no gradient; dequantise them to train")
    names = [name for name, is_wanted in zip(Request._fields, wanted, strict=False) if is_wanted]
    with on_device_of(out_grad):
        bind_context(out_grad)
        return gradients(request, out_grad, names)


@_backward.register_fake
def _fake_backward(out_grad: torch.Tensor, wanted: list[bool], *arguments: Any) -> list[torch.Tensor]:
    return [torch.empty_like(tensor) for tensor, is_wanted in zip(arguments, wanted, strict=False) if is_wanted]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.options = inputs[TENSORS:-1]
    ctx.save_for_backward(*inputs[:TENSORS])


def _differentiate(ctx: Any, out_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad)
    found = iter(_backward(out_grad, wanted, *ctx.saved_tensors, *ctx.options))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


_fused_experts.register_autograd(_differentiate, setup_context=_remember)
_eager_fused_experts = eager_function("FusedExperts", _run_arguments, _remember, _differentiate)
