"""The report's tables."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.harness import table
from benchmarks.moe.contenders import PEERS
from benchmarks.moe.floor import Rates
from benchmarks.moe.layers import OTHER_MODELS

Row = dict[str, Any]
"""One cell: a model at a token count. In its `us`, a contender that failed has None."""

READING_TOKENS = 32
SERVERS = ("vllm", "sglang")


def describe(rows: Sequence[Row], rates: Rates) -> list[str]:
    parts = [
        f"Times are µs per call. This run read {rates.bytes_per_us / 1e6:.2f} TB/s and multiplied at "
        f"{rates.flops_per_us / 1e6:.0f} TFLOP/s. A star marks a server that ships no file for the shape."
    ]
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault((row["model"] in OTHER_MODELS, row["sizes"]["weights"]), []).append(row)
    for group in groups.values():
        errors = {name: max(row["errors"].get(name, 0) for row in group) for row in group for name in row["errors"]}
        spelt = ", ".join(f"{name} {error:.2%}" for name, error in errors.items())
        parts += [_times(group), *_means(group), f"The largest errors of a token, by norm, are: {spelt}."]
    for row in rows:
        if row["match"] not in (None, "exact"):
            parts.append(f"For {_cell(row)}, `tuned` was served the match `{row['match']}`.")
        for name, failures in row["failures"].items():
            candidate, reason = next(iter(failures.items()))
            parts.append(f"For {_cell(row)}, {len(failures)} of {name}'s candidates failed. {candidate}: {reason}")
    return parts


def _times(rows: Sequence[Row]) -> str:
    def entry(row: Row, name: str) -> str:
        if (time := row["us"].get(name)) is None:
            return "failed" if name in row["us"] else ""
        has_no_file = name in SERVERS and not any(each.startswith("shipped") for each in row["screened_us"][name])
        return f"{time:,.1f}{'*' if has_no_file else ''}"

    names = list(dict.fromkeys(name for row in rows for name in row["us"]))
    rivals = [rival for rival in ("default", "best peer") if any(_gain(row, rival) for row in rows)]
    lines = [
        (
            row["model"],
            f"{row['tokens']:,}",
            *(entry(row, name) for name in names),
            *(f"{gain:.2f}x" if (gain := _gain(row, rival)) else "" for rival in rivals),
        )
        for row in rows
    ]
    return table(("model", "tokens", *names, *(f"tuned over {rival}" for rival in rivals)), lines)


def _means(rows: Sequence[Row]) -> list[str]:
    """Each ratio is the other's time over the tuned time."""
    lines = []

    def add(label: str, rival: str, counts: Callable[[Row], bool] = lambda row: True) -> None:
        if gains := {_cell(row): gain for row in rows if counts(row) and (gain := _gain(row, rival))}:
            worst, best = min(gains, key=gains.__getitem__), max(gains, key=gains.__getitem__)
            extremes = (f"{gains[cell]:.3f}x, {cell}" for cell in (worst, best))
            lines.append((label, len(gains), f"{statistics.geometric_mean(gains.values()):.3f}x", *extremes))

    for rival in "best peer", *PEERS, "vllm products", "sglang products", "default", "floor":
        add(rival, rival)
    for tokens in sorted({row["tokens"] for row in rows}):
        add(f"best peer, at {tokens:,} tokens", "best peer", lambda row, tokens=tokens: row["tokens"] == tokens)
    add(f"reading, at {READING_TOKENS} tokens", "reading", lambda row: row["tokens"] == READING_TOKENS)
    return [table(("tuned over", "cells", "geometric mean", "lowest", "highest"), lines)] if lines else []


def _gain(row: Row, rival: str) -> float | None:
    theirs = [time for name in (PEERS if rival == "best peer" else [rival]) if (time := row["us"].get(name))]
    return min(theirs) / ours if theirs and (ours := row["us"].get("tuned")) else None


def _cell(row: Row) -> str:
    return f"{row['model']} at {row['tokens']:,}"
