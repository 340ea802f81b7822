"""One call's checked arguments, and the shape that it is tuned as."""

import math
import numbers
from typing import NamedTuple

import torch

from tiletune.core.sizes import ceil_div
from tiletune.core.values import Shape
from tiletune.kernels.schedulers.schedule import check_lengths
from tiletune.kernels.shared.arguments import DTYPE_NAMES, check_same_device, whole_number

BLOCKS = (16, 32, 64, 128)
HEAD_SIZES = (64, 128)
_DTYPES = (torch.float16, torch.bfloat16)
# Positions are int32, and a tile may reach past the end.
_MOST_ROWS = 2**30


class Request(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    causal: bool
    scale: float
    cu_seqlens: torch.Tensor | None = None
    seqused: torch.Tensor | None = None
    layout: torch.Tensor | None = None
    block: int = 0
    """0 without a layout."""

    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def shape(self) -> Shape:
        batch, (rows, heads, depth) = self.batch(), self.q.shape[-3:]
        return {
            "batch": batch,
            "heads": heads,
            "seqlen": rows if self.cu_seqlens is None else ceil_div(rows, batch),
            "headdim": depth,
            "causal": self.causal,
            "dtype": DTYPE_NAMES[self.q.dtype],
            "group": heads // self.k.shape[-2],
            "lengths": "packed" if self.cu_seqlens is not None else "equal" if self.seqused is None else "padded",
            "block": self.block,
        }


def checked_request(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    scale: float | None,
    cu_seqlens: torch.Tensor | None,
    seqused: torch.Tensor | None,
    layout: torch.Tensor | None,
    block: int,
) -> Request:
    _check_operands(q, k, v, cu_seqlens is not None)
    if scale is not None and not isinstance(scale, numbers.Real | torch.SymFloat):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if cu_seqlens is not None:
        check_lengths("cu_seqlens", cu_seqlens, None, q.device)
    block = 0 if layout is None else whole_number("block", block)
    scale = 1 / math.sqrt(64 if q.shape[-1] == 64 else 128) if scale is None else float(scale)
    request = Request(q, k, v, bool(causal), scale, cu_seqlens, seqused, layout, block)
    if seqused is not None:
        check_lengths("seqused", seqused, request.batch(), q.device)
    if layout is not None:
        _check_layout(layout, block, q)
    return request


def _check_operands(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_packed: bool) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in _DTYPES or tensor.dtype != q.dtype:
            raise ValueError(f"{name} has dtype {tensor.dtype}; q, k and v must all be float16 or all be bfloat16")
        if tensor.ndim != (3 if is_packed else 4):
            expected = "[total, heads, headdim] with cu_seqlens" if is_packed else "[batch, seqlen, heads, headdim]"
            raise ValueError(f"{name} must have shape {expected}, not {list(tensor.shape)}")
        check_same_device(name, tensor, q.device)
    if q.shape[-1] not in HEAD_SIZES:
        raise ValueError(f"q has head size {q.shape[-1]}; use 64 or 128")
    if k.shape[:-2] != q.shape[:-2] or k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k has shape {list(k.shape)} and q {list(q.shape)}; they may differ only in their heads")
    if v.shape != k.shape:
        raise ValueError(f"v must have k's shape {list(k.shape)}, not {list(v.shape)}")
    heads, key_heads = q.shape[-2], k.shape[-2]
    if heads != 0 and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(f"k and v have {key_heads} heads, which must divide q's {heads}")
    if q.shape[-3] * heads > _MOST_ROWS:
        raise ValueError(f"q has {q.shape[-3]:,} tokens of {heads} heads, and may have 2^30 in all; split the heads")


def _check_layout(layout: torch.Tensor, block: int, q: torch.Tensor) -> None:
    if not isinstance(layout, torch.Tensor):
        raise TypeError(f"layout must be a tensor, not {type(layout).__name__}")
    if layout.is_complex() or (layout.is_floating_point() and layout.element_size() == 1):
        raise ValueError(f"layout has dtype {layout.dtype}; use bool")
    if block not in BLOCKS:
        raise ValueError(f"block must be one of {BLOCKS}, not {block!r}")
    if layout.device.type != "cpu":
        check_same_device("layout", layout, q.device)
    heads = q.shape[-2]
    # Only the device knows how long a packed sequence is.
    side = ceil_div(q.shape[1], block) if q.ndim == 4 else layout.shape[-1] if layout.ndim else 0
    if layout.ndim != 3 or layout.shape[0] not in (1, heads) or layout.shape[1:] != (side, side):
        raise ValueError(f"layout must have shape [{heads} or 1, {side}, {side}], not {list(layout.shape)}")
