"""Finds an update in place that was skipped, although it is as small as the rounding that a tolerance has to allow."""

import math

import torch

_CHUNK = 2**24
# The chance that rounding alone gives the longest run of unchanged elements.
_UNLIKELY = 1e-6
# In 32 bits and more a kernel computes as it stores, so this many steps may be its own rounding.
_WIDE_NOISE = 8
_MOST_BIAS, _FEWEST_FOR_BIAS = 0.35, 16


def missed_update(
    found: torch.Tensor, wanted: torch.Tensor, before: torch.Tensor, is_final: bool = False
) -> str | None:
    """Describes it, if `found` has not moved from `before` as `wanted` has.

    A whole row may share one rounding. If the verdict `is_final`, a run of unchanged elements is therefore not enough.
    """
    if not found.is_floating_point() or not found.shape == wanted.shape == before.shape:
        return None
    wide = torch.float64 if found.dtype == torch.float64 else torch.float32
    flat = [each.reshape(-1) for each in (found, wanted, before)]
    for start in range(0, found.numel(), _CHUNK):
        ours, theirs, old = (each[start : start + _CHUNK].to(found.device, found.dtype).to(wide) for each in flat)
        if (at := _first_miss(ours, theirs, old, found.dtype, is_final)) is not None:
            values = f"from {old[at].item():.7g} to {ours[at].item():.7g}, not to {theirs[at].item():.7g}"
            return f"misses an update: element {start + at} goes {values}"
    return None


def _first_miss(
    found: torch.Tensor, wanted: torch.Tensor, before: torch.Tensor, dtype: torch.dtype, is_final: bool
) -> int | None:
    # A change from zero is as large as its result, so the tolerance sees it.
    held = before.isfinite() & (before != 0) & wanted.isfinite()
    due = held & (wanted != before)
    if not (due & (found != wanted)).any():
        return None
    step = torch.maximum(before.abs(), wanted.abs()).log2().floor().exp2() * torch.finfo(dtype).eps
    due &= (wanted - before).abs() > (_WIDE_NOISE if dtype.itemsize > 2 else 0) * step
    stays, moves = due & (found == before), held & (found != before)
    errors = torch.where(moves, (found - wanted).abs() / step, 0)
    distance = torch.where(due, (wanted - before).abs() / step, 0)

    # It is farther from its goal than rounding has left any element that did move.
    if (far := stays & (distance > 1.5 + 2 * errors.max())).any():
        return _first(far)
    is_idle = stays.sum() >= _FEWEST_FOR_BIAS and not moves.any()
    if is_idle or (stays.any() and not is_final and _is_beyond_chance(stays[due], int((errors > 0).sum()))):
        return _first(stays)
    clear = distance >= 2
    bias = torch.where(clear, (found - wanted) / step * (wanted - before).sign(), 0).sum().abs()
    if clear.sum() >= _FEWEST_FOR_BIAS and bias > _MOST_BIAS * distance[clear].sum():
        return _first(clear & (found != wanted))
    return None


def _is_beyond_chance(stays: torch.Tensor, other_errors: int) -> bool:
    """Rounding leaves an element behind no more often than it moves one too far, and not many in a row."""
    count = int(stays.sum())
    values, lengths = torch.unique_consecutive(stays, return_counts=True)
    longest = int(lengths[values].max())
    rate = (other_errors + count - longest + 1) / (len(stays) + 1)
    return count > 4 * other_errors + 20 or math.log(len(stays)) + longest * math.log(rate) < math.log(_UNLIKELY)


def _first(mask: torch.Tensor) -> int:
    return int(mask.to(torch.uint8).argmax())
