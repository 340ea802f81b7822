"""The lookup rule. The service and the client both use it, so they agree."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tiletune.core.device import Device
from tiletune.core.errors import BadInput, unknown_kernel
from tiletune.core.records import Build, Fault, Problem, Winner
from tiletune.core.spec import KernelSpec
from tiletune.core.values import Config, Shape, canonical

FARTHEST_RATIO = 4


class Match(StrEnum):
    EXACT = "exact"
    OTHER_BUILD = "other_build"
    NEAREST_SHAPE = "nearest_shape"
    SIMILAR_DEVICE = "similar_device"
    DEFAULT = "default"


_TIERS = list(Match)


@dataclass(frozen=True)
class Answer:
    """A config and its tier. `shape`, `device` and `build` say where it was measured."""

    kernel: str
    match: Match
    config: Config | None = None
    time_us: float | None = None
    default_time_us: float | None = None
    shape: Shape | None = None
    device: str | None = None
    build: Build | None = None


def distance(spec: KernelSpec, a: Shape, b: Shape, farthest: float = FARTHEST_RATIO) -> float | None:
    """Log distance between two buckets; None if a fixed axis differs or a ranged one is too far off."""
    squares = 0.0
    for axis in spec.axes:
        if a[axis.name] != b[axis.name]:
            if not axis.ranged:
                return None
            ratio = max(a[axis.name], b[axis.name]) / min(a[axis.name], b[axis.name])
            if ratio > farthest:
                return None
            squares += math.log2(ratio) ** 2
    return math.sqrt(squares)


class Catalog:
    """Winners, indexed for lookups."""

    def __init__(self, specs: Iterable[KernelSpec], winners: Iterable[Winner], faults: Iterable[Fault] = ()) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self._families: dict[tuple[Any, ...], list[tuple[Shape, Winner]]] = defaultdict(list)
        self._builds: dict[tuple[str, str], dict[Build, float]] = defaultdict(dict)
        for winner in winners:
            self._add(winner)
        self._faults: dict[tuple[str, Build, str], list[Fault]] = defaultdict(list)
        for fault in faults:
            if (bucket := self._bucket(fault.problem)) is not None:
                self._faults[fault.problem.kernel, fault.problem.build, canonical(bucket)].append(fault)

    def spec(self, kernel: str) -> KernelSpec:
        if kernel not in self.specs:
            raise unknown_kernel(kernel, self.specs)
        return self.specs[kernel]

    def candidates(
        self, kernel: str, shape: Shape, device: Device, triton: str | None = None, source: str | None = None
    ) -> Sequence[Answer]:
        """Every answer for a parsed shape, best first. The last is always the default."""
        spec = self.spec(kernel)
        bucket = spec.bucket(shape)
        build = self._build(kernel, device, triton, source)
        faults = self._faults.get((kernel, build, canonical(bucket)), ()) if self._faults else ()
        barred = [fault.config for fault in faults if device.is_same_model(fault.problem.device)]
        ranked = []
        for tuned_bucket, winner in self._families.get(_family(spec, shape), ()):
            gap = distance(spec, bucket, tuned_bucket)
            match = None if gap is None else _tier(winner, device, build, gap)
            if match is not None and winner.config not in barred:
                ranked.append(((_TIERS.index(match), gap, *_preference(winner, device, build)), match, winner))
        ranked.sort(key=lambda entry: entry[0])
        return [*(_answer(match, winner) for _, match, winner in ranked), Answer(kernel, Match.DEFAULT)]

    def _bucket(self, problem: Problem) -> Shape | None:
        try:
            spec = self.spec(problem.kernel)
            # Parsed again, so that a result stays valid when its kernel gains an axis with a default.
            return spec.bucket(spec.shape(problem.shape))
        except BadInput:
            return None

    def _add(self, winner: Winner) -> None:
        problem, bucket = winner.problem, self._bucket(winner.problem)
        if bucket is None:
            return
        self._families[_family(self.specs[problem.kernel], bucket)].append((bucket, winner))
        builds = self._builds[problem.kernel, problem.device.key]
        builds[problem.build] = max(builds.get(problem.build, 0), winner.tuned_at.timestamp())

    def _build(self, kernel: str, device: Device, triton: str | None, source: str | None) -> Build:
        """Fills in what was not named: the highest Triton version tuned on the device, and its last-tuned source."""
        tuned = self._builds.get((kernel, device.key), {})
        fitting = [build for build in tuned if triton in (None, build.triton) and source in (None, build.source)]
        return max(fitting, key=lambda b: (b.version, tuned[b]), default=Build(triton or "", source or ""))


def _family(spec: KernelSpec, shape: Shape) -> tuple[Any, ...]:
    return (spec.name, *(shape[axis.name] for axis in spec.axes if not axis.ranged))


def _tier(winner: Winner, device: Device, build: Build, gap: float) -> Match | None:
    if device.is_same_model(winner.problem.device):
        if gap > 0:
            return Match.NEAREST_SHAPE
        return Match.EXACT if winner.problem.build == build else Match.OTHER_BUILD
    fits = device.shared_memory is None or winner.shared_memory <= device.shared_memory
    return Match.SIMILAR_DEVICE if fits and device.is_similar(winner.problem.device) else None


def _preference(winner: Winner, device: Device, build: Build) -> tuple[float, ...]:
    """Orders equally near winners: the same code, the same Triton, a card of like size, the latest."""
    tuned = winner.problem
    return (
        tuned.build.source != build.source,
        tuned.build.triton != build.triton,
        abs((tuned.device.multiprocessors or 0) - device.multiprocessors) if device.multiprocessors else 0,
        -winner.tuned_at.timestamp(),
    )


def _answer(match: Match, winner: Winner) -> Answer:
    tuned = winner.problem
    return Answer(
        kernel=tuned.kernel,
        match=match,
        config=dict(winner.config),
        time_us=winner.time_us,
        default_time_us=winner.default_time_us,
        shape=dict(tuned.shape),
        device=tuned.device.name,
        build=tuned.build,
    )
