"""The public function, which launches directly or through an operator that `torch.compile` knows."""

from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from tiletune.client.runtime import launch
from tiletune.core.values import Config
from tiletune.kernels.attention.request import Request, checked_request
from tiletune.kernels.attention.tuning import ATTENTION
from tiletune.kernels.shared.arguments import check_launchable, on_device_of
from tiletune.kernels.shared.descriptors import bind_context
from tiletune.kernels.shared.operators import config_text, needs_operator, read_config, wants_gradient

_LARGEST_SCALE = 1e38
_NO_GRADIENT = "tiletune's attention is forward only; call it under torch.no_grad(), or detach q, k and v"


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens: torch.Tensor | None = None,
    seqused: torch.Tensor | None = None,
    layout: torch.Tensor | None = None,
    block: int = 128,
    config: Config | None = None,
) -> torch.Tensor:
    """Self-attention over [batch, seqlen, heads, headdim], or [total, heads, headdim] with `cu_seqlens`.

    `layout` [heads or 1, blocks, blocks] lists the (query, key) blocks that count. A row with nothing to attend to,
    or past `seqused`, is zero.
    """
    request = checked_request(q, k, v, causal, scale, cu_seqlens, seqused, layout, block)
    if not torch.compiler.is_compiling() and any(unpack_dual(each).tangent is not None for each in (q, k, v)):
        raise NotImplementedError(_NO_GRADIENT)
    given = [each for each in (q, k, v, cu_seqlens, seqused, layout) if each is not None]
    if any(needs_operator(each) or wants_gradient(each) for each in given):
        out: torch.Tensor = _attention(*request, config_text(config))
        return out
    return _attend(request, config)


def _attend(request: Request, config: Config | None) -> torch.Tensor:
    q, layout = request.q, request.layout
    check_launchable("q", q)
    if not abs(request.scale) <= _LARGEST_SCALE:
        raise ValueError(f"scale must be finite in fp32, not {request.scale}")
    if q.numel() == 0 or request.batch() == 0:
        return q.new_zeros(q.shape)
    if layout is not None and layout.is_cpu:
        if layout.dtype != torch.bool and ((layout != 0) & (layout != 1)).any():
            raise ValueError("layout must hold only 0 and 1")
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError("layout is on the CPU, from where a graph cannot copy it; move it to the GPU first")
        request = request._replace(layout=layout.bool().to(q.device))
    with on_device_of(q):
        bind_context(q)
        out: torch.Tensor = launch(ATTENTION, request.shape(), q.device, config, request)
    return out


@torch.library.custom_op(
    "tiletune::attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, bool causal, float scale, Tensor? cu_seqlens, Tensor? seqused, "
    "Tensor? layout, SymInt block, str? config) -> Tensor",
)
def _attention(*arguments: Any) -> torch.Tensor:
    return _attend(Request(*arguments[:-1]), read_config(arguments[-1]))


@_attention.register_fake
def _fake(q: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty(q.shape)


@torch.library.custom_op("tiletune::attention_backward", mutates_args=())
def _refuse_gradients(out_grad: torch.Tensor, key_heads: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """An operator, as `torch.compile` traces the backward pass even if it never runs."""
    raise NotImplementedError(_NO_GRADIENT)


@_refuse_gradients.register_fake
def _fake_gradients(out_grad: torch.Tensor, key_heads: int) -> tuple[torch.Tensor, ...]:
    *rows, heads, depth = out_grad.shape
    return tuple(out_grad.new_empty(*rows, count, depth) for count in (heads, key_heads, key_heads))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.key_heads = inputs[1].shape[-2]


def _differentiate(ctx: Any, out_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_refuse_gradients(out_grad, ctx.key_heads), *[None] * (len(ctx.needs_input_grad) - 3)


_attention.register_autograd(_differentiate, setup_context=_remember)
