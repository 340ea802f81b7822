"""Keeps a shipped winner from another bucket where the fitted rules know of a clearly faster config.

Tiles that suit a shape often leave most of the GPU idle on one of a quarter of its size.
"""

import functools
import math

from tiletune.core.devices import Device
from tiletune.core.lookup.faults import FaultIndex
from tiletune.core.records import Build, Winner
from tiletune.core.values import Shape, canonical

OUTPACED = "the fitted rules expect another config to be faster on this shape"
_CLEARLY_SLOWER = 1.05


class Outpaced:
    """For one lookup, which asks about the nearest winners first."""

    def __init__(self, kernel: str, shape: Shape, device: Device, build: Build, faults: FaultIndex) -> None:
        self._asked, self._build, self._faults = (kernel, shape, device), build, faults
        self._nearest_outpaced = math.inf

    def objection(self, winner: Winner, gap: float) -> str | None:
        """Users' own winners, and configs that the rules do not know, are lent unless a nearer one was outpaced."""
        is_behind_one = gap > self._nearest_outpaced
        if not (winner.shipped or is_behind_one) or not self._ratios:
            return None
        ratio = self._ratios.get(canonical(winner.config))
        if not (is_behind_one if ratio is None else ratio > _CLEARLY_SLOWER):
            return None
        self._nearest_outpaced = min(self._nearest_outpaced, gap)
        return OUTPACED

    @functools.cached_property
    def _ratios(self) -> dict[str, float]:
        """Each config's estimate over the fitted default's. Empty if that may not be served."""
        from tiletune.core.spaces.fitted import estimates  # An exact lookup never needs it.

        (kernel, _, device), (times, default) = self._asked, estimates(*self._asked)
        if default is None or self._faults.has_failed(kernel, default, device, self._build.code):
            return {}
        least = times[canonical(default)]
        return {text: time / least for text, time in times.items()}
