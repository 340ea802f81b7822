"""An output that the program only reduces, so that another config may lay it out otherwise."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tiletune.tuner.checking.buffers import bits
from tiletune.tuner.checking.output_check import OutputCheck
from tiletune.tuner.checking.reductions import SUMS, Reduction

# A sum would hide errors in a few elements, whereas another layout changes most of them.
_LEAST_CHANGED_SHARE = 0.25
_LIKE_SHARE_PER_PROGRAM = 0.1


class Launched(NamedTuple):
    config: str
    """Its canonical text."""
    grid: tuple[int, ...]


class ReducedOutput:
    """Equal reductions alone prove little: a permuted output has them, and so has any softmax."""

    def __init__(self, expected: OutputCheck, reductions: Sequence[Reduction], witness: Launched) -> None:
        self._expected, self._reductions, self._witness = expected, reductions, witness

    def difference(self, found: torch.Tensor, launched: Launched) -> str | None:
        if (elementwise := self._expected.difference(found)) and not self._has_other_layout(found, launched):
            return elementwise
        for reduction in self._reductions:
            # Any result would equal a NaN.
            if reduction.result(_wide(self._expected.value), self._witness.config).isnan().any():
                return elementwise
            if (elementwise or reduction.follows_config) and (difference := self._reduced(reduction, found, launched)):
                return f"is reduced by the program, and its {reduction.last.method} {difference}"
        return None

    def _reduced(self, reduction: Reduction, found: torch.Tensor, launched: Launched) -> str | None:
        expected, witness = self._expected, self._witness.config
        wanted, terms = reduction.result(_wide(expected.value), witness), None
        if reduction.last.method in SUMS and wanted.is_floating_point():
            # Terms may cancel, which leaves a sum far smaller than its rounding errors.
            squares = reduction.last._replace(method="sum")
            terms = dataclasses.replace(reduction, last=squares).result(_wide(expected.value) ** 2, witness).sqrt() / 2
            if reduction.last.method == "mean":
                terms *= wanted.numel() / max(1, reduction.selected(expected.value, witness).numel())
        try:
            result = reduction.result(_wide(found), launched.config)
        except (RuntimeError, IndexError, KeyError) as error:
            return f"cannot be taken ({error}), unlike that"
        return expected.like(wanted, terms).difference(result)

    def _has_other_layout(self, found: torch.Tensor, launched: Launched) -> bool:
        expected = self._expected
        ours, theirs = (_filled(each, expected.before) for each in (found, expected.value))
        counts = int(ours.sum()), int(theirs.sum())
        if expected.mismatches(found).sum() < _LEAST_CHANGED_SHARE * (ours | theirs).sum():
            return False
        if counts[0] == counts[1]:
            wanted, result = _wide(expected.value)[theirs].sort().values, _wide(found)[ours].sort().values
            if not expected.like(wanted).difference(result):
                return False
        is_launchers_own = all(each.stays_in_launcher and each.last.method in SUMS for each in self._reductions)
        return (is_launchers_own or _follows_grid(*counts, launched.grid, self._witness.grid)) and self._covers(theirs)

    def _covers(self, written: torch.Tensor) -> bool:
        places, left = torch.arange(len(written), device=written.device), written.clone()
        for reduction in self._reductions:
            left[reduction.selected(places, self._witness.config).reshape(-1)] = False
        return not left.any()


def _follows_grid(ours: int, theirs: int, grid: Sequence[int], witness_grid: Sequence[int]) -> bool:
    """Whether the number of elements changes as that of the programs does, along some of the grid's dimensions."""
    ratios = [one / max(1, other) for one, other in zip(grid, witness_grid, strict=False) if one != other]
    subsets = (some for size in range(1, len(ratios) + 1) for some in itertools.combinations(ratios, size))
    return ours != theirs and any(
        math.isclose(ours, theirs * math.prod(some), rel_tol=_LIKE_SHARE_PER_PROGRAM) for some in subsets
    )


def _filled(tensor: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """A hook may clear the whole buffer, so zeros do not count."""
    return (bits(tensor) != bits(before)) & (bits(tensor) != 0)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
