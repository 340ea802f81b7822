"""Attention's inputs for tests, and a twin of it that does not rely on the package's own reference."""

import itertools

import torch

from tests.kernels.common import rounding

TMA = {"TILE_M": 64, "TILE_N": 64, "TMA": True, "PACK": False, "schedule": "lpt", "num_warps": 4, "num_stages": 3}


def operands(*rows, heads=2, group=1, depth=64, dtype=torch.float16, device):
    return [torch.randn(*rows, count, depth, device=device).to(dtype) for count in (heads, *[heads // group] * 2)]


def bounds_of(lengths, device, start=0):
    return torch.tensor([*itertools.accumulate(lengths, initial=start)], dtype=torch.int32, device=device)


def spans(q, cu_seqlens=None, seqused=None, **_):
    """The index of each sequence's used rows."""
    bounds = [(0, q.shape[1])] * len(q) if cu_seqlens is None else itertools.pairwise(cu_seqlens.tolist())
    for number, (first, last) in enumerate(bounds):
        rows = slice(first, last if seqused is None else min(last, first + max(int(seqused[number]), 0)))
        yield (number, rows) if cu_seqlens is None else rows


def plain_attention(q, k, v, causal=False, scale=None, layout=None, block=128, **lengths):
    out, group = torch.zeros_like(q, dtype=torch.float32), q.shape[-2] // k.shape[-2]
    for span, head in itertools.product(spans(q, **lengths), range(q.shape[-2])):
        scores = q[span][:, head].float() @ k[span][:, head // group].float().T
        seen = torch.ones_like(scores, dtype=torch.bool)
        if layout is not None:
            listed = layout[head % len(layout)].bool().repeat_interleave(block, 0).repeat_interleave(block, 1)
            seen = torch.nn.functional.pad(listed, (0, len(seen) - len(listed)) * 2).to(q.device)
        seen = seen.tril() if causal else seen
        weights = (scores * (q.shape[-1] ** -0.5 if scale is None else scale)).masked_fill(~seen, -torch.inf).softmax(1)
        out[span][:, head] = weights.where(seen, 0) @ v[span][:, head // group].float()
    return out


def assert_attends(result, expected, config=None):
    error = rounding(result.dtype)
    torch.testing.assert_close(result.float(), expected, rtol=error, atol=error, msg=lambda text: f"{config}: {text}")
