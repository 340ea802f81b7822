"""Attention in plain fp32 PyTorch, a few queries at a time, so that long sequences fit."""

import torch

from tiletune.kernels.attention.request import Request

_SCORES_AT_ONCE, _MOST_QUERIES = 2**27, 1024


def attention_fp32(request: Request) -> torch.Tensor:
    """Every used value must be finite."""
    q, k, v = (each.flatten(0, -3) for each in request[:3])
    firsts, positions, lengths = _places(request, len(q))
    is_used, heads = (positions >= 0) & (positions < lengths), q.shape[1]
    out = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
    used = is_used.nonzero()[:, 0]
    at_once = min(_MOST_QUERIES, max(1, _SCORES_AT_ONCE // heads // max(int(lengths.max()), 1)))
    for rows in used.split(at_once) if len(used) else ():
        keys = used[(used >= firsts[rows[0]]) & (used < firsts[rows[-1]] + lengths[rows[-1]])]
        seen = (firsts[rows, None] == firsts[keys])[None]
        if request.causal:
            seen = seen & (keys <= rows[:, None])
        if request.layout is not None:
            side = request.layout.shape[1]
            listed = torch.nn.functional.pad(request.layout != 0, (0, 1, 0, 1))
            down, across = ((positions[each] // request.block).clamp(max=side) for each in (rows, keys))
            seen = seen & listed[:, down][:, :, across]
        own_k, own_v = (each[keys].float().repeat_interleave(heads // k.shape[1], 1).transpose(0, 1) for each in (k, v))
        scores = (q[rows].float().transpose(0, 1) @ own_k.mT).mul_(request.scale).masked_fill_(~seen, -torch.inf)
        out[rows] = (scores.softmax(-1).masked_fill_(~seen, 0) @ own_v).transpose(0, 1)
    return out.view(request.q.shape)


def _places(request: Request, total: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each token: the first one of its sequence, its position there, and the sequence's used length."""
    tokens = torch.arange(total, device=request.q.device)
    bounds = request.cu_seqlens
    if bounds is None:
        bounds = torch.arange(request.batch() + 1, device=tokens.device) * request.q.shape[1]
    bounds = bounds.long().contiguous()
    lengths = bounds.diff() if request.seqused is None else bounds.diff().minimum(request.seqused)
    sequences = torch.bucketize(tokens, bounds[1:-1], right=True)
    return bounds[sequences], tokens - bounds[sequences], lengths[sequences]
