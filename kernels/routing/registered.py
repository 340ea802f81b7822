"""Runs a request: directly, or through an operator that autograd and `torch.compile` know."""

from collections.abc import Sequence
from typing import Any

import torch

from tiletune.client.runtime import launch
from tiletune.core.values import Config
from tiletune.kernels.routing.gradient import launch_backward
from tiletune.kernels.routing.launcher import launch_tables
from tiletune.kernels.routing.outputs import Outputs, allocate, allocate_tables
from tiletune.kernels.routing.request import Request
from tiletune.kernels.routing.tuning import ROUTING
from tiletune.kernels.shared.arguments import DTYPE_NAMES, check_launchable, on_device_of
from tiletune.kernels.shared.operators import config_text, eager_function, needs_autograd, needs_operator, read_config

_REQUEST = (
    "Tensor scores, Tensor? given, Tensor? n_rows, SymInt row_limit, SymInt experts, SymInt kept, SymInt k, str weights"
)


def route(request: Request, config: Config | None) -> Sequence[torch.Tensor]:
    if needs_operator(request.scores):
        outputs: Sequence[torch.Tensor] = _routing(*request, config_text(config))
    elif needs_autograd(request.scores):
        outputs = _eager_routing(*request, config)
    else:
        outputs = _route(request, config)
    return outputs


def make_tables(hist: torch.Tensor, n_slots: int) -> Sequence[torch.Tensor]:
    tables: Sequence[torch.Tensor] = (_expert_tables if needs_operator(hist) else _make_tables)(hist, n_slots)
    return tables


def _route(request: Request, config: Config | None) -> Outputs:
    scores = request.scores
    check_launchable("expt_scal" if request.weights == "given" else "logits", scores)
    with on_device_of(scores):
        if scores.shape[0] == 0:
            empty = allocate(scores, 0, request.kept)
            return Outputs(*empty[:4], *launch_tables(empty.hist.zero_(), 0))
        shape = {
            "tokens": scores.shape[0],
            "experts": request.experts,
            "topk": request.k,
            "dtype": DTYPE_NAMES[scores.dtype],
            "sm_first": request.weights == "softmax_first",
        }
        outputs: Outputs = launch(ROUTING, shape, scores.device, config, request)
    return outputs


def _make_tables(hist: torch.Tensor, n_slots: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    check_launchable("expt_hist", hist)
    with on_device_of(hist):
        return launch_tables(hist.contiguous(), n_slots)


_expert_tables = torch.library.custom_op("tiletune::expert_tables", _make_tables, mutates_args=())
_expert_tables.register_fake(allocate_tables)


@torch.library.custom_op(
    "tiletune::routing", mutates_args=(), schema=f"({_REQUEST}, str? config) -> ({', '.join(['Tensor'] * 7)})"
)
def _routing(*arguments: Any) -> tuple[torch.Tensor, ...]:
    return tuple(_route(Request(*arguments[:-1]), read_config(arguments[-1])))


@_routing.register_fake
def _fake_routing(*arguments: Any) -> tuple[torch.Tensor, ...]:
    request = Request(*arguments[:-1])
    return tuple(allocate(request.scores, request.scores.shape[0] * request.k, request.kept))


@torch.library.custom_op(
    "tiletune::routing_backward",
    mutates_args=(),
    schema=f"(Tensor gates_grad, Tensor positions, Tensor offsets, {_REQUEST}) -> Tensor",
)
def _routing_backward(
    gates_grad: torch.Tensor, positions: torch.Tensor, offsets: torch.Tensor, *arguments: Any
) -> torch.Tensor:
    request = Request(*arguments)
    if request.scores.shape[0] == 0:
        return request.scores.new_empty(request.scores.shape)
    with on_device_of(gates_grad):
        return launch_backward(request, gates_grad, positions, offsets)


@_routing_backward.register_fake
def _fake_backward(
    gates_grad: torch.Tensor, positions: torch.Tensor, offsets: torch.Tensor, scores: torch.Tensor, *_: Any
) -> torch.Tensor:
    return scores.new_empty(scores.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    outputs, ctx.scalars = Outputs(*output), inputs[3:-1]
    ctx.save_for_backward(outputs.positions, outputs.offsets, *inputs[:3])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gates_grad: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
    positions, offsets, *tensors = ctx.saved_tensors
    request, others = Request(*tensors, *ctx.scalars), [None] * len(Request._fields)
    if gates_grad is None:
        return None, *others
    if request.weights == "given":
        return torch.where(positions >= 0, gates_grad[positions.clamp(min=0)], 0).view(request.scores.shape), *others
    return _routing_backward(gates_grad, positions, offsets, *request), *others


_routing.register_autograd(_differentiate, setup_context=_remember)
_eager_routing = eager_function(
    "Routing", lambda *arguments: tuple(_route(Request(*arguments[:-1]), arguments[-1])), _remember, _differentiate
)
