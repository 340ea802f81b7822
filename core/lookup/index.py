"""The lookup rule. The service and the client both use it, so they agree."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tiletune.core import spaces
from tiletune.core.devices import Device
from tiletune.core.errors import BadInput, unknown_kernel
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.lookup.faults import FaultIndex
from tiletune.core.lookup.nearest import Tree, nearest_first
from tiletune.core.lookup.outgrown_tiles import outgrown_tile
from tiletune.core.lookup.outpaced import Outpaced
from tiletune.core.lookup.standing import Place, dtype_of, excess_memory, is_same_slot, misfit, place_of, preference
from tiletune.core.names import full_name
from tiletune.core.records import Build, CheckedAgainst, Fault, Problem, Winner
from tiletune.core.values import Config, Shape

FARTHEST_RATIO = 4
_MOST_REMEMBERED = 4096


class Match(StrEnum):
    EXACT = "exact"
    OTHER_BUILD = "other_build"
    NEAREST_SHAPE = "nearest_shape"
    OTHER_DTYPE = "other_dtype"
    SIMILAR_DEVICE = "similar_device"
    DEFAULT = "default"


@dataclass(frozen=True)
class Answer:
    """A config and its tier. `shape`, `device` and `build` say where it was measured.

    `checked_against` says what its result was compared with: the kernel's reference, or the default config's result.
    `checked_on_shape` says whether that check was on the very shape that was asked for.
    `fitted` marks a default that follows rules which were fitted to the shipped trials.
    """

    kernel: str
    match: Match
    config: Config | None = None
    time_us: float | None = None
    default_time_us: float | None = None
    shape: Shape | None = None
    device: str | None = None
    build: Build | None = None
    checked_against: CheckedAgainst | None = None
    checked_on_shape: bool = False
    fitted: bool = False


class WinnerIndex:
    """Winners, indexed for lookups."""

    def __init__(self, specs: Iterable[KernelSpec], winners: Iterable[Winner], faults: Iterable[Fault] = ()) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self._trees: dict[Device, dict[tuple[Any, ...], Tree[Winner]]] = {}
        self.faults = FaultIndex()
        self._builds: dict[tuple[str, str], dict[Build, dict[int, Winner]]] = defaultdict(dict)
        self._ranked_builds: dict[tuple[str, str], dict[Build, tuple[object, ...]]] = {}
        self._relatives: dict[Device, tuple[list[Device], list[Device]]] = {}
        for winner in winners:
            self.add(winner)
        for fault in faults:
            self.add(fault)

    def spec(self, kernel: str) -> KernelSpec:
        if kernel not in self.specs:
            raise unknown_kernel(kernel, self.specs)
        return self.specs[kernel]

    def spec_called(self, name: str) -> KernelSpec:
        """For a name that a user gave, which may be a unique ending."""
        return self.specs.get(name) or self.specs[full_name(name, self.specs)]

    def candidates(
        self, kernel: str, shape: Shape, device: Device, triton: str | None = None, source: str | None = None
    ) -> Iterator[Answer]:
        """Every answer for a parsed shape, best first. The last is always the default."""
        spec = self.spec(kernel)
        for match, winner, objection in self.ranking(kernel, shape, device, triton, source):
            if objection is None and not outgrown_tile(spec, winner, shape, lambda: self._lenders(kernel, device)):
                yield answer_of(match, winner, spec, shape)
        yield default_answer(kernel, shape, device, self.build(kernel, device, triton, source), self.faults)

    def ranking(
        self, kernel: str, shape: Shape, device: Device, triton: str | None = None, source: str | None = None
    ) -> Iterator[tuple[Match, Winner, str | None]]:
        """The winners within reach, best first, each with the reason why it must not be served, if there is one."""
        spec = self.spec(kernel)
        build, has_faults = self.build(kernel, device, triton, source), kernel in self.faults

        dtype = shape["dtype"] if spec.interchangeable_dtypes else None

        def is_twin(winner: Winner) -> bool:
            return dtype is not None and dtype_of(spec, winner) != dtype

        same, similar = self._related_devices(device)
        outpaced = Outpaced(kernel, shape, device, build, self.faults)
        for devices in (same, similar):
            for gap, winners in self._nearest(devices, spec, shape, FARTHEST_RATIO):
                if len(winners) > 1:
                    winners.sort(key=lambda winner: (is_twin(winner), preference(winner, device, build)))
                for winner in winners:
                    objection = misfit(winner, shape, build)
                    if has_faults and not objection:
                        objection = self.faults.objection(spec, winner, shape, device, build)
                    if devices is similar and not objection:
                        objection = excess_memory(winner, device)
                    if gap and not objection:
                        objection = outpaced.objection(winner, gap)
                    if devices is similar:
                        yield Match.SIMILAR_DEVICE, winner, objection
                    elif is_twin(winner):
                        yield Match.OTHER_DTYPE, winner, objection
                    else:
                        same_bucket = Match.EXACT if winner.problem.build == build else Match.OTHER_BUILD
                        yield Match.NEAREST_SHAPE if gap else same_bucket, winner, objection

    def neighbours(self, problem: Problem, farthest_ratio: float) -> Iterator[Winner]:
        """Other problems' winners on this or a similar device, nearest first."""
        if self._place_of(problem) is not None:
            spec, (same, similar) = self.specs[problem.kernel], self._related_devices(problem.device)
            for _, winners in self._nearest([*same, *similar], spec, spec.shape(problem.shape), farthest_ratio):
                winners.sort(key=lambda winner: (winner.problem.device not in same, -winner.tuned_at.timestamp()))
                yield from (winner for winner in winners if winner.problem != problem)

    def build(self, kernel: str, device: Device, triton: str | None = None, source: str | None = None) -> Build:
        """Fills in what was not named: the highest Triton version tuned on the device, and its last-tuned source."""
        for build in self._builds_on(kernel, device.key):
            if triton in (None, build.triton) and source in (None, build.source):
                return build
        if source is None:
            # The winners that it may borrow must all be of one revision of the kernel.
            same, similar = self._related_devices(device)
            ranked = (each for other in (*same, *similar) for each in self._builds_on(kernel, other.key).items())
            source = max(((rank, build.source) for build, rank in ranked), default=((), ""))[1]
        return Build(triton or "", source)

    def by_build(self) -> dict[tuple[str, str, Build], list[Winner]]:
        """A copy of the winners, by kernel, device key and build."""
        return {
            (*key, build): list(winners.values())
            for key, builds in self._builds.items()
            for build, winners in builds.items()
        }

    def add(self, record: Winner | Fault, unless_taken: bool = False) -> None:
        """`unless_taken` leaves a winner out if its bucket has one for that device and build."""
        if isinstance(record, Fault):
            return self.faults.add(record)
        problem = record.problem
        if (place := self._place_of(problem)) is None:
            return
        if (families := self._trees.get(problem.device)) is None:
            families = self._trees[problem.device] = defaultdict(Tree)
            self._relatives.clear()
        rivals, key = families[place.family].items_at(place.point), (problem.kernel, problem.device.key)
        if not (
            unless_taken and rivals and any(is_same_slot(self.specs[problem.kernel], record, each) for each in rivals)
        ):
            rivals.append(record)
            self._builds[key].setdefault(problem.build, {})[id(record)] = record
            self._ranked_builds.pop(key, None)

    def remove(self, record: Winner | Fault) -> None:
        """Takes the very object that was added."""
        if isinstance(record, Fault):
            return self.faults.remove(record)
        problem = record.problem
        if (place := self._place_of(problem)) is None:
            return
        self._trees[problem.device][place.family].items_at(place.point).remove(record)
        builds = self._builds[problem.kernel, problem.device.key]
        del builds[problem.build][id(record)]
        if not builds[problem.build]:
            del builds[problem.build]
        self._ranked_builds.pop((problem.kernel, problem.device.key), None)

    def _builds_on(self, kernel: str, device_key: str) -> dict[Build, tuple[object, ...]]:
        """Each with its rank, the highest first."""
        key = kernel, device_key
        if key not in self._ranked_builds and (tuned := self._builds.get(key)):
            ranks = {build: build_rank(build, winners.values()) for build, winners in tuned.items()}
            self._ranked_builds[key] = dict(sorted(ranks.items(), key=lambda each: each[1], reverse=True))
        return self._ranked_builds.get(key, {})

    def _place_of(self, problem: Problem) -> Place | None:
        if (spec := self.specs.get(problem.kernel)) is None:
            return None
        try:
            # Parsed again, so that a result stays valid when its kernel gains an axis with a default.
            return place_of(spec, spec.shape(problem.shape))
        except BadInput:
            return None

    def _related_devices(self, device: Device) -> tuple[list[Device], list[Device]]:
        """Those with winners: of the same model, and of others that are similar."""
        if (known := self._relatives.get(device)) is None:
            if len(self._relatives) >= _MOST_REMEMBERED:
                self._relatives.clear()
            same = [other for other in self._trees if device.is_same_model(other)]
            similar = [other for other in self._trees if other not in same and device.is_similar(other)]
            known = self._relatives[device] = same, similar
        return known

    def _lenders(self, kernel: str, device: Device) -> Iterator[Winner]:
        """All of the kernel's winners on this device and on similar ones."""
        for key in {other.key for devices in self._related_devices(device) for other in devices}:
            for winners in self._builds.get((kernel, key), {}).values():
                yield from winners.values()

    def _nearest(
        self, devices: Sequence[Device], spec: KernelSpec, shape: Shape, ratio: float
    ) -> Iterator[tuple[float, list[Winner]]]:
        place = place_of(spec, shape)
        trees = [tree for device in devices if (tree := self._trees[device].get(place.family))]
        return nearest_first(trees, place.point, ratio)


def build_rank(build: Build, winners: Collection[Winner]) -> tuple[object, ...]:
    """Higher for a later build. One that has only shipped winners is not what this fleet runs."""
    return not all(w.shipped for w in winners), build.version, max(w.tuned_at for w in winners)


def answer_of(match: Match, winner: Winner, spec: KernelSpec, shape: Shape) -> Answer:
    """`shape` is the one that was asked for."""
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
        checked_against=winner.checked_against,
        checked_on_shape=tuned.shape == shape or (len(tuned.shape) < len(shape) and spec.shape(tuned.shape) == shape),
    )


def default_answer(kernel: str, shape: Shape, device: Device, build: Build, faults: FaultIndex) -> Answer:
    """For a shape with no winner. It has a config only if there is a fitted one, and that has never failed."""
    if kernel in spaces.BUILT_IN and device.arch:
        from tiletune.core.spaces.fitted import fitted_default  # An exact lookup never needs it.

        config = fitted_default(kernel, shape, device)
        if config and not faults.has_failed(kernel, config, device, build.code):
            return Answer(kernel, Match.DEFAULT, config, fitted=True)
    return Answer(kernel, Match.DEFAULT)
