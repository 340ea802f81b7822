"""A slice is the shapes that differ in one axis only, so that they can lie on one line."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from tiletune.api.dashboard.winner_tables import Key, WinnerTable
from tiletune.core.devices import INTERPRETER
from tiletune.core.errors import BadInput
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Winner
from tiletune.core.values import Shape, canonical

MOST_OFFERED = 50
_SAMPLE = 100


class Slicing:
    def __init__(self, spec: KernelSpec, x: str) -> None:
        if not spec.axis(x).ranged:
            raise BadInput(f"axis {x!r} is not ranged, so nothing can be plotted against it")
        self._spec, self.x, self._names = spec, x, sorted(axis.name for axis in spec.axes)
        self._at = self._names.index(x)
        self._names.remove(x)

    def fullest(self, tuned: Sequence[WinnerTable], most: int = MOST_OFFERED) -> list[Key]:
        """Those with the most points first; those that only the interpreter has come last."""
        counts = Counter(self._slices(k for each in tuned if each.device != INTERPRETER for k in each.current))
        interpreted = Counter(self._slices(k for each in tuned if each.device == INTERPRETER for k in each.current))
        return list(dict.fromkeys(key for key, _ in counts.most_common(most) + interpreted.most_common(most)))[:most]

    def points(self, winner_table: WinnerTable, chosen: Key) -> list[tuple[float, Winner]]:
        before, at, after = chosen[: self._at], self._at, chosen[self._at :]
        found = (
            (key[at], w) for key, w in winner_table.current.items() if key[:at] == before and key[at + 1 :] == after
        )
        return sorted(found, key=lambda point: point[0])

    def others(self, chosen: Key) -> Shape:
        """The other axes' values, in their declared order, without those at their defaults."""
        values = dict(zip(self._names, chosen, strict=True))
        axes = (axis for axis in self._spec.axes if axis.name in values)
        return {axis.name: values[axis.name] for axis in axes if values[axis.name] != axis.default}

    def text(self, chosen: Key) -> str:
        return canonical(self.others(chosen))

    def parse(self, text: str) -> Key | None:
        """The text may come from a slicing along another axis. None if it then lacks an axis, or is nonsense."""
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            values, axes = json.loads(text), map(self._spec.axis, self._names)
            return tuple(axis.parse(values.get(axis.name, axis.default)) for axis in axes)
        return None

    def _slices(self, keys: Iterable[Key]) -> Iterable[Key]:
        at = self._at
        return (key[:at] + key[at + 1 :] for key in keys)


def natural_axis(spec: KernelSpec, tuned: Sequence[WinnerTable]) -> str | None:
    """The ranged axis along which a sample of the shapes gives the longest line."""
    names = sorted(axis.name for axis in spec.axes)
    sample = {key for each in tuned[:_SAMPLE] for key in islice(each.current, _SAMPLE)}

    def longest(name: str) -> int:
        at = names.index(name)
        return max(Counter(key[:at] + key[at + 1 :] for key in sample).values(), default=0)

    return max((axis.name for axis in spec.axes if axis.ranged), key=longest, default=None)
