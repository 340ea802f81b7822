"""One call of the experts, with its arguments checked."""

from typing import NamedTuple

import torch

from tiletune.core.sizes import ceil_div
from tiletune.core.spaces.moe_tilings import MXFP4_BLOCK, UNQUANTISED, WEIGHT_FORMATS
from tiletune.core.values import Shape
from tiletune.kernels.moe.quantised.formats import EXPONENTS, checked_block, checked_weights
from tiletune.kernels.routing.outputs import HEIGHTS, MOST_EXPERTS, MOST_TILES_PER_EXPERT
from tiletune.kernels.routing.request import MOST_PICKS
from tiletune.kernels.shared.arguments import DTYPE_NAMES, check_input, check_same_device

ACTIVATIONS = ("silu", "gpt_oss", "gelu_tanh", "relu2", "silu_step")
GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0
LARGEST_WORKSPACE = 2**30
# So many of a request's fields, from the first, are tensors or None.
TENSORS = 10
# All of them may go to one expert, whose tiles routing's maps must be able to number.
_MOST_SLOTS = HEIGHTS[0] * MOST_TILES_PER_EXPERT


class Request(NamedTuple):
    x: torch.Tensor
    w1: torch.Tensor
    w2: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    b1: torch.Tensor | None = None
    b2: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None
    w1_scale: torch.Tensor | None = None
    w2_scale: torch.Tensor | None = None
    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    interleaved: bool = False
    weights_on_input: bool = False
    scale: float = 1.0
    local_share: float = 1.0
    weights: str = UNQUANTISED
    """Quantised ones are [experts, rows, bytes]."""
    block: int = 0
    """The number of columns that share a scale."""
    power_of_two_scales: bool = False

    def sizes(self) -> tuple[int, int, int]:
        """The experts, the hidden size and the width."""
        return _sizes(self.w2, self.weights)

    def halves(self) -> int:
        return 1 if self.activation == "relu2" else 2

    def shape(self) -> Shape:
        (tokens, topk), (experts, hidden, width) = self.topk_ids.shape, self.sizes()
        return {
            "tokens": tokens,
            "hidden": hidden,
            "width": width,
            "experts": experts,
            "topk": topk,
            "dtype": DTYPE_NAMES[self.x.dtype],
            "activation": self.activation,
            "local_share": self.local_share,
            "transposed": self.w1.stride(1) == 1 != self.w1.stride(2),
            "weights": self.weights,
        }

    def tensors(self) -> list[torch.Tensor]:
        return [each for each in self[:TENSORS] if isinstance(each, torch.Tensor)]

    def runs(self) -> list[slice]:
        """Runs of tokens of about one length, for each of which the workspace is within its bound."""
        (tokens, topk), (_, hidden, width) = self.topk_ids.shape, self.sizes()
        # Quantised weights multiply a prepared copy of each product's input. In fp8, 32 values may have a scale.
        prepared_size = {UNQUANTISED: 0, "fp8_block": 1 + 4 / 32}.get(self.weights, self.x.itemsize)
        per_slot = (hidden + width) * self.x.itemsize + (width + hidden / topk) * prepared_size
        slots = min(int(LARGEST_WORKSPACE / per_slot), _MOST_SLOTS)
        count = ceil_div(tokens, max(1, slots // topk))
        return [slice(tokens * run // count, tokens * (run + 1) // count) for run in range(count)]

    def of_tokens(self, run: slice) -> "Request":
        return self._replace(x=self.x[run], topk_weights=self.topk_weights[run], topk_ids=self.topk_ids[run])


def checked_request(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    activation: str = "silu",
    interleaved: bool = False,
    b1: torch.Tensor | None = None,
    b2: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    weights_on_input: bool = False,
    scale: float = 1.0,
    local_share: float | None = None,
    weights: str | None = None,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    power_of_two_scales: bool | None = None,
) -> Request:
    alpha, limit = _activation_numbers(activation, alpha, limit, interleaved)
    weights = _weight_format(weights, w1_scale, w2_scale, power_of_two_scales)
    for name, tensor in (("x", x), ("topk_weights", topk_weights)):
        check_input(name, tensor)
        check_same_device(name, tensor, x.device)
    if weights == UNQUANTISED:
        _check_unquantised(x, w1, w2)
    else:
        w1, w2 = checked_weights("w1", w1, weights, x.device), checked_weights("w2", w2, weights, x.device)
    if x.ndim != 2 or w2.ndim != 3 or w2.shape[1] != x.shape[1]:
        raise ValueError(
            f"x must be [tokens, hidden] and w2 [experts, hidden, width], not {list(x.shape)} and {list(w2.shape)}; "
            "pass weights that are stored the other way round as `w.transpose(1, 2)`"
        )
    experts, hidden, width = sizes = _sizes(w2, weights)
    if not 1 <= experts <= MOST_EXPERTS or hidden == 0 or width == 0:
        raise ValueError(f"w2 has shape {list(w2.shape)}, but needs 1 to {MOST_EXPERTS} experts that are not empty")
    rows = width if activation == "relu2" else 2 * width
    if weights == "mxfp4" and hidden % MXFP4_BLOCK:
        raise ValueError(f"x has {hidden} columns, but mxfp4 weights need a multiple of {MXFP4_BLOCK}")
    columns = hidden // 2 if weights == "mxfp4" else hidden
    _check_shape("w1", w1, (experts, rows, columns), f"for {activation} and w2 of shape {list(w2.shape)}")
    _check_ids("topk_ids", topk_ids, 2, x.device)
    if not 1 <= topk_ids.shape[1] <= MOST_PICKS:
        raise ValueError(f"topk_ids must have 1 to {MOST_PICKS} picks for each token, not {topk_ids.shape[1]}")
    for name, tensor in (("topk_ids", topk_ids), ("topk_weights", topk_weights)):
        _check_shape(name, tensor, (x.shape[0], topk_ids.shape[1]), "as [tokens, picks]")
    for name, bias, size in (("b1", b1, rows), ("b2", b2, hidden)):
        if bias is not None:
            check_input(name, bias)
            check_same_device(name, bias, x.device)
            _check_shape(name, bias, (experts, size), "as a row for each expert")
    if expert_map is not None:
        _check_ids("expert_map", expert_map, 1, x.device)
    if local_share is None:
        local_share = 1.0 if expert_map is None else experts / max(experts, expert_map.shape[0])
    elif not 0 < local_share <= 1:
        raise ValueError(f"local_share must be above 0 and at most 1, not {local_share}")
    options = activation, alpha, limit, bool(interleaved), bool(weights_on_input), float(scale), float(local_share)
    request = Request(x, w1, w2, topk_weights, topk_ids, b1, b2, expert_map, w1_scale, w2_scale, *options)
    if weights == UNQUANTISED:
        return request
    block = checked_block((w1_scale, w2_scale), weights, sizes, request.halves(), request.interleaved, x.device)
    if power_of_two_scales is None:
        power_of_two_scales = weights == "fp8_block" and w1_scale is not None and w1_scale.dtype in EXPONENTS
    return request._replace(weights=weights, block=block, power_of_two_scales=bool(power_of_two_scales))


def check_out(out: torch.Tensor, x: torch.Tensor) -> None:
    check_input("out", out)
    check_same_device("out", out, x.device)
    _check_shape("out", out, x.shape, "like x")
    if out.dtype != x.dtype:
        raise ValueError(f"out must have x's dtype, {x.dtype}, not {out.dtype}")


def _sizes(w2: torch.Tensor, weights: str) -> tuple[int, int, int]:
    experts, hidden, stored = w2.shape
    return experts, hidden, 2 * stored if weights == "mxfp4" else stored


def _weight_format(weights: str | None, w1_scale: object, w2_scale: object, power_of_two_scales: bool | None) -> str:
    weights = UNQUANTISED if weights is None else weights
    if not isinstance(weights, str) or weights not in WEIGHT_FORMATS:
        raise ValueError(f"weights must be one of {', '.join(WEIGHT_FORMATS)}, not {weights!r:.60}")
    if weights == UNQUANTISED and (w1_scale is not None or w2_scale is not None):
        raise ValueError('w1_scale and w2_scale need weights="fp8_block" or weights="mxfp4"')
    if power_of_two_scales and weights != "fp8_block":
        raise ValueError(f"power_of_two_scales belongs to fp8_block weights, not to {weights} ones")
    return weights


def _check_unquantised(x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor) -> None:
    for name, tensor in (("w1", w1), ("w2", w2)):
        if isinstance(tensor, torch.Tensor) and tensor.itemsize == 1:
            raise ValueError(f"{name} has dtype {tensor.dtype}; name its format in `weights`, and pass its scales")
        check_input(name, tensor)
        check_same_device(name, tensor, x.device)
    if not x.dtype == w1.dtype == w2.dtype:
        raise ValueError(f"x, w1 and w2 must have one dtype, not {x.dtype}, {w1.dtype} and {w2.dtype}")


def _activation_numbers(
    activation: str, alpha: float | None, limit: float | None, interleaved: bool
) -> tuple[float, float | None]:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if alpha is not None and activation != "gpt_oss":
        raise ValueError(f"alpha belongs to the activation gpt_oss, not to {activation}")
    if activation == "relu2" and (limit is not None or interleaved):
        raise ValueError("relu2 has no gate, so it takes neither limit nor interleaved")
    if activation == "silu_step" and limit is None:
        raise ValueError("the activation silu_step needs a limit")
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be above 0, not {limit}")
    if activation == "gpt_oss":
        return float(GPT_OSS_ALPHA if alpha is None else alpha), float(GPT_OSS_LIMIT if limit is None else limit)
    return 1.0, None if limit is None else float(limit)


def _check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...], reason: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)} {reason}, not {list(tensor.shape)}")


def _check_ids(name: str, ids: torch.Tensor, dimensions: int, device: torch.device) -> None:
    if not isinstance(ids, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(ids).__name__}")
    if ids.dtype not in (torch.int32, torch.int64) or ids.ndim != dimensions:
        raise ValueError(
            f"{name} must be {dimensions}-dimensional int32 or int64, not {list(ids.shape)} of {ids.dtype}"
        )
    check_same_device(name, ids, device)
