"""Attention beside compiled FlexAttention and SDPA, the gain of its schedules, and short sequences beside padded ones.

It launches what a fresh install is served, and first tunes the shapes for which that is not `exact`.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.calls import Call
from benchmarks.harness import host_microseconds, peak_bytes, report, shipped_or_tuned, side_by_side, table
from tiletune.client import Tolerance, explain
from tiletune.core.values import Config, Shape, describe
from tiletune.kernels.attention import attention
from tiletune.kernels.attention.request import Request
from tiletune.kernels.attention.tuning import ATTENTION
from tiletune.kernels.schedulers import KINDS
from tiletune.tuner.checking.outputs import find_difference
from tiletune.tuner.shapes import suite_shapes

FLEX_BLOCK = 128
FLEX_MODES = {"flex": None, "flex tuned": "max-autotune-no-cudagraphs"}
SDPA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
# Only to show that a peer is given the same work.
LOOSE = Tolerance(3e-2, 3e-2)
# Both have a mean of 34. The second leaves padding little to waste.
SHORT_LENGTHS = [(4, 64), (30, 38)]

Row = dict[str, Any]


def ours(request: Request, config: Config | None = None) -> torch.Tensor:
    return attention(*request[:3], **dict(zip(request._fields[3:], request[3:], strict=True)), config=config)


def block_mask(request: Request) -> BlockMask:
    """Built once and not timed. Only a causal diagonal is masked, which is FlexAttention's best case."""
    side, device = request.q.shape[1] // FLEX_BLOCK, request.q.device
    listed = torch.ones(1, side, side, dtype=torch.bool, device=device) if request.layout is None else request.layout
    diagonal = torch.eye(side, dtype=torch.bool, device=device) & request.causal
    lists = []
    for blocks in (listed & diagonal, listed.tril(-1) if request.causal else listed):
        lists += blocks.sum(-1).int()[None], blocks.int().argsort(dim=-1, descending=True, stable=True).int()[None]
    mask = (lambda batch, head, query, key: query >= key) if request.causal else None
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=FLEX_BLOCK, mask_mod=mask)


def heads_first(function: Call, **options: Any) -> Call:
    return lambda request: function(*(each.transpose(1, 2) for each in request[:3]), **options).transpose(1, 2)


def peers_for(request: Request) -> dict[str, Call]:
    """SDPA has no layouts, so it does the dense work."""
    torch.compiler.reset()
    grouped, mask = request.q.shape != request.k.shape, block_mask(request)
    peers = {
        name: heads_first(torch.compile(flex_attention, dynamic=False, mode=mode), block_mask=mask, enable_gqa=grouped)
        for name, mode in FLEX_MODES.items()
    }
    for name, backend in SDPA_BACKENDS.items():
        sdpa = functools.partial(dense_attention, backend)
        peers[name] = heads_first(sdpa, is_causal=request.causal, enable_gqa=grouped)
    return peers


def dense_attention(backend: SDPBackend, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


def checked_inputs(shape: Shape) -> tuple[Request, torch.Tensor]:
    torch.manual_seed(2024)
    (request,) = ATTENTION.make_inputs(shape, torch.device("cuda"))
    return request, checked(request)


def checked(request: Request) -> torch.Tensor:
    expected = ATTENTION.reference(request)
    if difference := find_difference(ours(request), expected, ATTENTION.tolerance(request.shape())):
        sys.exit(f"{describe(request.shape())}: {difference}")
    return expected


def timed(request: Request, contenders: dict[str, Call]) -> Row:
    shape, times = request.shape(), side_by_side(contenders, [request], ATTENTION.cache)
    served, scratch = explain("attention", **shape), peak_bytes(ours, [request]) - request.q.nbytes
    print(describe(shape), served.answer.config, times, scratch, file=sys.stderr)
    return {"shape": shape, "config": served.answer.config, "source": served.source, "us": times, "scratch": scratch}


def beside_peers(shape: Shape) -> Row:
    request, expected = checked_inputs(shape)
    peers = peers_for(request)
    comparable = FLEX_MODES if shape["block"] else peers
    wrong = [name for name in comparable if find_difference(peers[name](request), expected, LOOSE)]
    own = {"default": functools.partial(ours, config=ATTENTION.default(shape)), "tuned": ours}
    host = host_microseconds({"tuned": ours, "flex": peers["flex"]}, [request])
    return timed(request, own | peers) | {"wrong": wrong, "host_us": host}


def by_schedule(shape: Shape) -> Row:
    """The winner, with only its schedule changed."""
    request, winner = checked_inputs(shape)[0], explain("attention", **shape).answer.config
    return timed(request, {kind: functools.partial(ATTENTION.launch, winner | {"schedule": kind}) for kind in KINDS})


def beside_padded(shape: Shape, shortest: int, longest: int) -> Row:
    """Every length occurs as often. The padded batch is made beforehand."""
    packed, batch = checked_inputs(shape)[0], shape["batch"]
    half = torch.arange(batch // 2, device="cuda") % (longest - shortest + 1)
    lengths = torch.cat([shortest + half, longest - half])[torch.randperm(batch, device="cuda")].int()
    packed = packed._replace(cu_seqlens=torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int())
    is_used = torch.arange(longest, device="cuda") < lengths[:, None]
    wide = [each.new_zeros(batch, longest, *each.shape[1:]).index_put_((is_used,), each) for each in packed[:3]]
    padded = Request(*wide, packed.causal, packed.scale)
    with_lengths = padded._replace(seqused=lengths)
    for request in (packed, padded, with_lengths):
        checked(request)
    sdpa = heads_first(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    # Padded to 38 and to 64, a batch has one bucket and one winner, so it may take the packed batch's tile instead.
    borrowed = explain("attention", **shape).answer.config | {"schedule": "single"}
    others = {
        "padded": lambda _: ours(padded),
        "padded, same tile": lambda _: ATTENTION.launch(borrowed, padded),
        "seqused": lambda _: ours(with_lengths),
        "sdpa": lambda _: sdpa(padded),
    }
    return timed(packed, {"packed": ours} | others) | {"lengths": f"{shortest} to {longest}"}


def sizes(shape: Shape) -> str:
    heads = f"{shape['heads']}" + (f"/{shape['heads'] // shape['group']}" if shape["group"] > 1 else "")
    return f"{shape['batch']:,} x {shape['seqlen']:,} x {heads} x {shape['headdim']}"


def times(row: Row) -> list[str]:
    return [f"{time:.0f}" for time in row["us"].values()]


def tables(long: list[Row], ragged: list[Row], short: list[Row]) -> list[str]:
    def beside_flex(row: Row) -> list[str]:
        shape, us = row["shape"], row["us"]
        mask = " and ".join(name for name in ("causal", "block") if shape[name]) or "none"
        gain, rate = min(us[name] for name in FLEX_MODES) / us["tuned"], ATTENTION.flops(shape) / us["tuned"] / 1e6
        return [sizes(shape), mask, *times(row), f"{gain:.2f}x", "" if shape["block"] else f"{rate:.0f}"]

    def beside_plain(row: Row) -> list[str]:
        us, tuned = row["us"], row["config"]["schedule"]
        plain = "varlen" if row["shape"]["lengths"] == "packed" else "single"
        return [sizes(row["shape"]), row["shape"]["lengths"], *times(row), tuned, f"{us[plain] / us[tuned]:.2f}x"]

    host = {name: sorted(row["host_us"][name] for row in long)[len(long) // 2] for name in ("tuned", "flex")}
    return [
        table(("sizes", "mask", *long[0]["us"], "over flex", "TFLOP/s"), [*map(beside_flex, long)]),
        table(("sizes", "lengths", *KINDS, "tuned", "over plain"), [*map(beside_plain, ragged)]),
        table(("lengths", *short[0]["us"]), [[row["lengths"], *times(row)] for row in short]),
        f"Median host time: {host['tuned']:.0f} µs, against FlexAttention's {host['flex']:.0f} µs.",
        f"Most scratch bytes, by table: {[max(row['scratch'] for row in rows) for rows in (long, ragged, short)]}.",
        *(f"For {describe(row['shape'])}, {name} is wrong." for row in long for name in row["wrong"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    long, ragged, short = (suite_shapes(ATTENTION, suite) for suite in ("long", "ragged", "short"))
    (packed,) = (shape for shape in short if shape["lengths"] == "packed")
    with shipped_or_tuned(attention=long + ragged + short):
        rows = {
            "ragged": [by_schedule(shape) for shape in ragged],
            "short": [beside_padded(packed, *lengths) for lengths in SHORT_LENGTHS],
            "long": [beside_peers(shape) for shape in long],
        }
    report(output, "attention", rows, *tables(**rows))


if __name__ == "__main__":
    main()
