"""What a buffer must hold after a launch, and how nearly."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tiletune.tuner.checking.buffers import bits
from tiletune.tuner.checking.updates import missed_update

# Configs round differently. These leave room for that in a kernel that computes in its least precise argument's dtype.
_RTOL_BY_BYTES = {8: 1e-9, 4: 1e-4}
_RTOL_FLOAT16, _RTOL_COARSER = 4e-3, 2e-2
# Each atomic addition to 16 bits rounds, in an order that differs even between two runs of one config.
_SUM_ALLOWANCE = 4
_ROUNDINGS = 8
_NEIGHBOURS = 32
# A fill such as -1e30 must not excuse the errors beside it.
_MOST_OVER_TYPICAL = 64
# How far a reference may be off because of tf32, or of another order of operations.
_NEAR_MISS, _LEAST_NEAR_RTOL, _MOST_NEAR_RTOL = 32, 1e-2, 0.1
_CHUNK, _MOST_SAMPLED = 2**24, 2**20


class OutputCheck:
    """Without `atol`, errors are measured against what the launch changed, so that small results and updates count."""

    def __init__(
        self,
        value: torch.Tensor,
        before: torch.Tensor,
        dtypes: Iterable[torch.dtype],
        atol: float | None,
        rtol: float | None,
        is_sum: bool = False,
    ) -> None:
        self.value, self.before, self._atol = value, before, atol
        self._has_own_tolerance = atol is not None or rtol is not None
        self.least_size: torch.Tensor | None = None
        self.rtol, self._typical = rtol or 0.0, 0.0
        if value.is_floating_point():
            if rtol is None:
                coarsest = max(_rtol(dtype) for dtype in (value.dtype, *dtypes) if dtype.is_floating_point)
                self.rtol = max(coarsest, torch.finfo(value.dtype).eps)
                self.rtol *= _SUM_ALLOWANCE if is_sum and value.itemsize == 2 else 1
            self._typical = self._median_change()

    @property
    def can_detect_errors(self) -> bool:
        """Zeros and NaNs come out of a wrong config too."""
        if self.value.is_floating_point():
            return self._typical > 0
        return bool(((self.value != self.before) & (self.value != 0)).any())

    def difference(self, found: torch.Tensor) -> str | None:
        if found.shape != self.value.shape:
            return f"has the shape {tuple(found.shape)}, not {tuple(self.value.shape)}"
        if torch.equal(bits(found), bits(self.value)):
            return None
        for start, ours, wanted, good, allowed in self._compared(found):
            if not good.all():
                at = int(good.to(torch.uint8).argmin())
                margin = "" if allowed is None else f" ± {allowed[at].item():.2g}"
                return f"holds {ours[at].item():.7g} at element {start + at}, not {wanted[at].item():.7g}{margin}"
        return missed_update(found, self.value, self.before)

    def mismatches(self, found: torch.Tensor) -> torch.Tensor:
        """A flat mask of the elements that are beyond the tolerance."""
        masks = [~good for _, _, _, good, _ in self._compared(found)]
        return torch.cat(masks) if masks else found.new_zeros(0, dtype=torch.bool)

    def is_near(self, found: torch.Tensor) -> bool:
        """Whether it is within the user's tolerance, or within one that the user might well give."""
        if found.shape != self.value.shape:
            return False
        loose = copy.copy(self)
        if not self._has_own_tolerance:
            loose.rtol = max(self.rtol, min(max(_NEAR_MISS * self.rtol, _LEAST_NEAR_RTOL), _MOST_NEAR_RTOL))
        return not loose.mismatches(found).any()

    def like(self, value: torch.Tensor, least_size: torch.Tensor | None = None) -> "OutputCheck":
        """Of another value, with this tolerance. An element's error may be that of one of `least_size`."""
        other = OutputCheck(value, torch.zeros_like(value), (), self._atol, self.rtol)
        if least_size is not None:
            other.least_size = least_size.reshape(-1).nan_to_num(0, 0)
        return other

    def _compared(self, found: torch.Tensor) -> Iterator[tuple[int, Any, Any, torch.Tensor, torch.Tensor | None]]:
        for start, (ours, wanted, before) in _chunks(found, self.value, self.before):
            good, allowed = ours == wanted, None
            if wanted.is_floating_point():
                allowed = self._allowed(wanted, before)
                if self.least_size is not None:
                    allowed = allowed.maximum(2 * self.rtol * self.least_size[start : start + _CHUNK])
                good |= (wanted.isfinite() & ((ours - wanted).abs() <= allowed)) | (ours.isnan() & wanted.isnan())
            yield start, ours, wanted, good, allowed

    def _allowed(self, wanted: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        if self._atol is not None:
            return self._atol + self.rtol * wanted.abs()
        change = _change(wanted, before)
        # A sum's error follows the size of its terms, which its neighbours show better than its own value.
        groups = torch.nn.functional.pad(change, (0, -len(change) % _NEIGHBOURS)).view(-1, _NEIGHBOURS)
        nearby = groups.median(dim=1).values.clamp(self._typical, _MOST_OVER_TYPICAL * self._typical)
        rounding = min(self.rtol, _ROUNDINGS * torch.finfo(self.value.dtype).eps) * wanted.abs()
        scaled = self.rtol * (change + nearby.repeat_interleave(_NEIGHBOURS)[: len(change)])
        return torch.maximum(scaled, rounding)

    def _median_change(self) -> float:
        samples = []
        for _, (wanted, before) in _chunks(self.value, self.before):
            changes = (change := _change(wanted, before))[change > 0]
            samples.append(changes[:: len(changes) // _MOST_SAMPLED + 1].clone())
        return float(sizes.median()) if samples and len(sizes := torch.cat(samples)) else 0.0


def _change(wanted: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """The size of an update, or of the new value if that is less. 0 where the value is not finite."""
    return torch.fmin((wanted - before).abs(), wanted.abs()).nan_to_num(0, 0)


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Floats come in at least 32 bits."""
    flat = [each.reshape(-1) for each in tensors]
    for start in range(0, len(flat[0]), _CHUNK):
        parts = [each[start : start + _CHUNK] for each in flat]
        yield start, [each.float() if each.is_floating_point() and each.itemsize < 4 else each for each in parts]


def _rtol(dtype: torch.dtype) -> float:
    return _RTOL_FLOAT16 if dtype == torch.float16 else _RTOL_BY_BYTES.get(dtype.itemsize, _RTOL_COARSER)
