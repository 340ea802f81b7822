"""Keeps a shipped winner from another bucket where the fitted rules know of a clearly faster config.

Tiles that suit a shape often leave most of the GPU idle on one of a quarter of its size.
"""

import functools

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
        self._has_objected = False

    def objection(self, winner: Winner) -> str | None:
        """Users' own winners, and configs that the rules do not know, are lent unless a nearer one was outpaced."""
        if not (winner.shipped or self._has_objected) or not self._estimates:
            return None
        time = self._estimates.get(canonical(winner.config))
        is_outpaced = self._has_objected if time is None else time > _CLEARLY_SLOWER * min(self._estimates.values())
        self._has_objected |= is_outpaced
        return OUTPACED if is_outpaced else None

    @functools.cached_property
    def _estimates(self) -> dict[str, float]:
        """Empty if the fitted default may not be served."""
        from tiletune.core.spaces import fitted  # An exact lookup never needs it.

        kernel, _, device = self._asked
        config = fitted.least(times := fitted.estimates(*self._asked))
        return {} if config is None or self._faults.has_failed(kernel, config, device, self._build.code) else times
