"""Attention beside SDPA and compiled FlexAttention, the gain of its schedules, and short sequences beside padded ones.

It launches what a fresh install is served, and first tunes the shapes for which that is not `exact`.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.calls import Call
from benchmarks.harness import host_microseconds, one_by_one, peak_bytes, report, shipped_or_tuned, side_by_side, table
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
    listed = request.layout
    diagonal = torch.eye(listed.shape[1], dtype=torch.bool, device=listed.device) & request.causal
    lists = []
    for blocks in (listed & diagonal, listed.tril(-1) if request.causal else listed):
        lists += blocks.sum(-1).int()[None], blocks.int().argsort(dim=-1, descending=True, stable=True).int()[None]
    mask = (lambda batch, head, query, key: query >= key) if request.causal else None
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=FLEX_BLOCK, mask_mod=mask)


def heads_first(function: Call, **options: Any) -> Call:
    return lambda request: function(*(each.transpose(1, 2) for each in request[:3]), **options).transpose(1, 2)


def peers_for(request: Request) -> dict[str, Call]:
    """SDPA has no layouts. Without one, its cuDNN backend is far ahead of FlexAttention."""
    grouped = request.q.shape != request.k.shape
    if request.layout is None:
        return {
            name: heads_first(functools.partial(dense_attention, backend), is_causal=request.causal, enable_gqa=grouped)
            for name, backend in SDPA_BACKENDS.items()
        }
    torch.compiler.reset()
    mask = block_mask(request)
    return {
        name: heads_first(torch.compile(flex_attention, dynamic=False, mode=mode), block_mask=mask, enable_gqa=grouped)
        for name, mode in FLEX_MODES.items()
    }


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
    wrong = [name for name in peers if find_difference(peers[name](request), expected, LOOSE)]
    own = {"default": functools.partial(ours, config=ATTENTION.default(shape)), "tuned": ours}
    host = host_microseconds({"tuned": ours} | peers, [request])
    alone = {} if shape["block"] else one_by_one({"tuned": ours, "cudnn": peers["cudnn"]}, [request], ATTENTION.cache)
    return timed(request, own | peers) | {"wrong": wrong, "host_us": host, "alone_us": alone}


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


def peer_tables(rows: list[Row], peers: Collection[str]) -> list[str]:
    def line(row: Row) -> list[str]:
        shape, us, alone = row["shape"], row["us"], row["alone_us"]
        gain = min(us[name] for name in peers) / us["tuned"]
        rate = ATTENTION.flops(shape) / us["tuned"] / 1e6
        apart = [f"{alone['cudnn'] / alone['tuned']:.2f}x", f"{rate:.0f}"] if alone else []
        return [sizes(shape), "causal" if shape["causal"] else "none", *times(row), f"{gain:.2f}x", *apart]

    first = rows[0]
    header = "sizes", "mask", *first["us"], "over the best peer", *(("alone", "TFLOP/s") if first["alone_us"] else ())
    host = (f"{name} {statistics.median(row['host_us'][name] for row in rows):.0f}" for name in first["host_us"])
    return [
        table(header, [*map(line, rows)]),
        f"Median host µs: {', '.join(host)}.",
        *(f"For {describe(row['shape'])}, {name} is wrong." for row in rows for name in row["wrong"]),
    ]


def tables(part: str, rows: list[Row]) -> list[str]:
    def beside_plain(row: Row) -> list[str]:
        us, tuned = row["us"], row["config"]["schedule"]
        plain = "varlen" if row["shape"]["lengths"] == "packed" else "single"
        return [sizes(row["shape"]), row["shape"]["lengths"], *times(row), tuned, f"{us[plain] / us[tuned]:.2f}x"]

    if part == "ragged":
        found = [table(("sizes", "lengths", *KINDS, "tuned", "over plain"), [*map(beside_plain, rows)])]
    elif part == "short":
        found = [table(("lengths", *rows[0]["us"]), [[row["lengths"], *times(row)] for row in rows])]
    else:
        found = peer_tables(rows, SDPA_BACKENDS if part == "dense" else FLEX_MODES)
    return [*found, f"Most scratch bytes: {max(row['scratch'] for row in rows)}."]


def measure(part: str, shapes: list[Shape]) -> list[Row]:
    if part == "short":
        (packed,) = (shape for shape in shapes if shape["lengths"] == "packed")
        return [beside_padded(packed, *lengths) for lengths in SHORT_LENGTHS]
    return [*map(by_schedule if part == "ragged" else beside_peers, shapes)]


def main() -> None:
    long = suite_shapes(ATTENTION, "long")
    parts = {
        "dense": [shape for shape in long if not shape["block"]] + suite_shapes(ATTENTION, "unmasked"),
        **{suite: suite_shapes(ATTENTION, suite) for suite in ("ragged", "short")},
        "layout": [shape for shape in long if shape["block"]],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", action="append", choices=parts, help="time only this part; may be repeated")
    arguments = parser.parse_args()
    parts = {part: parts[part] for part in arguments.only or parts}
    with shipped_or_tuned(attention=[shape for shapes in parts.values() for shape in shapes]):
        rows = {part: measure(part, shapes) for part, shapes in parts.items()}
    report(arguments.output, "attention", rows, *(text for each in rows.items() for text in tables(*each)))


if __name__ == "__main__":
    main()
