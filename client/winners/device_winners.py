"""One device's sources, merged. A lookup indexes only the winners that it could get."""

import dataclasses
from collections.abc import Iterator, Sequence

from tiletune.client.winners import sources
from tiletune.client.winners.sources import Source
from tiletune.core.axes import Axis
from tiletune.core.caching import cached
from tiletune.core.devices import Device
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.lookup.faults import FaultIndex
from tiletune.core.lookup.index import Match, WinnerIndex
from tiletune.core.names import full_name
from tiletune.core.records import Build, Winner
from tiletune.core.values import Shape

_MOST_REMEMBERED = 4096
_SAME_BUCKET = (Match.EXACT, Match.OTHER_BUILD)


class DeviceWinners:
    """What it answers never changes, so any thread may use it."""

    def __init__(self, ordered: Sequence[Source]) -> None:
        self.sources, self.snapshots = ordered, [snapshot for source in ordered for snapshot in source.snapshots]
        heads = (snapshot.head for snapshot in [*self.snapshots, *sources.shipped().snapshots][::-1])
        self._specs = {spec.name: spec for head in heads for spec in head.kernels}
        self._indexes: dict[object, WinnerIndex] = {}
        self._latest: dict[str, list[Winner]] = {}

    @cached
    def faults(self) -> FaultIndex:
        """Every source's faults count."""
        index = FaultIndex()
        for snapshot in self.snapshots:
            for fault in snapshot.head.faults:
                index.add(fault)
        return index

    def spec(self, kernel: str) -> KernelSpec:
        """`kernel` may be a unique ending of the name."""
        return self._specs[full_name(kernel, self._specs)]

    def ranking(
        self, spec: KernelSpec, shape: Shape, device: Device, build: Build
    ) -> Iterator[tuple[Match, Winner, str | None]]:
        """As `WinnerIndex.ranking`. The first two tiers need only the few winners that differ in bucketed axes."""
        for is_near in (True, False):
            equal = [axis for axis in spec.axes if not (axis.bucketed if is_near else axis.ranged)]
            for ranked in self._index(spec, equal, shape).ranking(spec.name, shape, device, build.triton, build.source):
                if (ranked[0] in _SAME_BUCKET) == is_near:
                    yield ranked
                elif is_near:
                    break

    def winners(self, spec: KernelSpec) -> list[Winner]:
        return [winner for group in self._index(spec, (), {}).by_build().values() for winner in group]

    def build(self, spec: KernelSpec, device: Device, triton: str | None, source: str | None) -> Build:
        """Fills in what was not named, as the service does."""
        if triton is not None and source is not None:
            return Build(triton, source)
        if (index := self._indexes.get(spec)) is None:
            index = self._indexes[spec] = WinnerIndex([spec], self._latest_of(spec.name))
        return index.build(spec.name, device, triton, source)

    def described(self, device: Device, kernel: str) -> Device:
        """A device that is known only by name gets the facts that the sources have of it."""
        if device.arch is None:
            for facts in self._devices(kernel):
                if facts and facts.arch and facts.key == device.key:
                    return dataclasses.replace(facts, name=device.name)
        return device

    def source_of(self, winner: Winner) -> str:
        return next(
            source.name for source in self.sources if any(snapshot.holds(winner) for snapshot in source.snapshots)
        )

    def _devices(self, kernel: str) -> Iterator[Device | None]:
        yield from (snapshot.head.device for snapshot in self.snapshots)
        yield from (winner.problem.device for winner in self._latest_of(kernel))

    def _latest_of(self, kernel: str) -> list[Winner]:
        if kernel not in self._latest:
            self._latest[kernel] = [winner for snapshot in self.snapshots for winner in snapshot.latest(kernel)]
        return self._latest[kernel]

    def _index(self, spec: KernelSpec, equal: Sequence[Axis], shape: Shape) -> WinnerIndex:
        """An earlier source wins a bucket; within a source, the latest winner does."""
        values = {axis.name: shape[axis.name] for axis in equal}
        if (index := self._indexes.get(key := (spec, *values.items()))) is None:
            index = WinnerIndex([spec], ())
            index.faults = self.faults
            for source in self.sources:
                winners = [winner for snapshot in source.snapshots for winner in snapshot.winners(spec.name, values)]
                for winner in sorted(winners, key=lambda w: (w.pinned, not w.shipped, w.tuned_at), reverse=True):
                    index.add(winner, unless_taken=True)
            if len(self._indexes) >= _MOST_REMEMBERED:
                self._indexes.clear()
            self._indexes[key] = index
        return index
