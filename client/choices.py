"""What a process has settled on: for each shape, the best config that it can launch."""

import contextlib
import json
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tiletune.client.device import is_capturing
from tiletune.client.fallbacks import failures_of, fallbacks
from tiletune.client.kernel import Kernel
from tiletune.client.notices import warn
from tiletune.client.winners import miss_reporter
from tiletune.client.winners.device_winners import DeviceWinners
from tiletune.client.winners.loader import WinnerLoader
from tiletune.client.winners.sources import SERVICE, UnreadablePin
from tiletune.core.devices import Device
from tiletune.core.errors import NoRightConfig
from tiletune.core.lookup.index import Answer, Match, answer_of
from tiletune.core.misses import Miss
from tiletune.core.records import Winner
from tiletune.core.values import Config, Shape, canonical

MOST_REMEMBERED = 16384

Bucket = tuple[Kernel, Device, str]


class Rejection(NamedTuple):
    match: Match
    winner: Winner
    reason: str


class Choice(NamedTuple):
    answer: Answer
    winner: Winner | None
    rejected: Sequence[Rejection]
    shelf: DeviceWinners | None
    """None if the lookup itself failed."""
    failure: str | None = None


class Choices:
    """Threads may race to fill an entry; `setdefault` makes them agree."""

    def __init__(self, library: WinnerLoader | None = None, earlier: "Choices | None" = None) -> None:
        self.hits: dict[tuple[Any, ...], Answer] = {}
        """By whatever the callers have at hand, so that a repeated call costs one lookup."""
        self.plans: dict[Hashable, tuple[Any, ...]] = {}
        """Likewise for decorated kernels: Triton's config, its values, and what shows that neither was edited."""
        self.current_gpu: Callable[[], int] | None = None
        self._libraries = {library.url: library} if library else {}
        self._shelves: dict[Bucket, DeviceWinners] = {}
        self._refusals: dict[Bucket, dict[str, str]] = earlier._refusals if earlier else {}  # noqa: SLF001
        self._has_warned = False

    @property
    def library(self) -> WinnerLoader:
        url = os.environ.get("TILETUNE_URL") or None
        return self._libraries.get(url) or self._libraries.setdefault(url, WinnerLoader(url))

    def choose(
        self,
        tunable: Kernel,
        shape: Shape,
        device: Device,
        reports: bool = True,
        survivors: Sequence[Config] | None = None,
    ) -> Choice:
        """`survivors` are the configs that a decorated kernel's pruning function leaves.

        With them, the answer has a config only if it is a winner's: `fallbacks` gives the others.
        """
        try:
            choice = self._choose(tunable, shape, device, survivors)
            if reports and choice.answer.match is not Match.EXACT:
                unusable = any(each.match is Match.EXACT for each in choice.rejected)
                miss = Miss(tunable.name, device.name, dict(shape), tunable.build, unusable)
                miss_reporter.report(self.library.url, _bucket(tunable, shape, device)[2], miss)
        except UnreadablePin:
            raise
        except Exception as error:
            self._warn_of(tunable, error)
            choice = Choice(Answer(tunable.name, Match.DEFAULT), None, (), None, repr(error))
        if choice.winner is not None or survivors is not None:
            return choice
        return choice._replace(answer=Answer(tunable.name, Match.DEFAULT, self._fallback(tunable, shape, device)))

    def fallbacks(self, tunable: Kernel, shape: Shape, device: Device, configs: Sequence[Config]) -> list[Config]:
        """`configs` in the order in which a launch without a winner tries them, less those known to be wrong."""
        try:
            ordered = fallbacks(tunable, shape, device, configs, self.shelf(tunable, shape, device))
        except (UnreadablePin, NoRightConfig):
            raise
        except Exception as error:
            self._warn_of(tunable, error)
            ordered = list(configs)
        refused = self._refusals.get(_bucket(tunable, shape, device), {})
        # One that was refused before comes last, as other arguments may have been the cause.
        return sorted(ordered, key=lambda config: canonical(config) in refused) if refused else ordered

    def has_faults(self, tunable: Kernel, device: Device) -> bool:
        """Whether any are known of a kernel of this name."""
        try:
            return tunable.name in self.library.shelf(device, may_wait=not is_capturing()).faults
        except UnreadablePin:
            raise
        except Exception as error:
            self._warn_of(tunable, error)
            return False

    def shelf(self, tunable: Kernel, shape: Shape, device: Device) -> DeviceWinners:
        if (shelf := self._shelves.get(bucket := _bucket(tunable, shape, device))) is None:
            shelf = self.library.shelf(device, may_wait=not is_capturing())
            # A bucket that was settled during a capture keeps that config when the service's winners arrive.
            if not self.library.is_final(shelf):
                shelf = self._shelves.setdefault(bucket, shelf)
        return shelf

    def remember(self, key: tuple[Any, ...], answer: Answer) -> None:
        if len(self.hits) >= MOST_REMEMBERED:
            self.hits.clear()
        with contextlib.suppress(TypeError):  # An axis may be given as an array, which cannot be hashed.
            self.hits[key] = answer

    def plan(self, key: Hashable, plan: tuple[Any, ...]) -> None:
        if len(self.plans) >= MOST_REMEMBERED:
            self.plans.clear()
        with contextlib.suppress(TypeError):
            self.plans[key] = plan

    def forget(self) -> None:
        """The next launches choose again, among the same winners."""
        self.hits.clear()
        self.plans.clear()

    def refuse(self, tunable: Kernel, shape: Shape, device: Device, config: Config | None, reason: str) -> None:
        self._refusals.setdefault(_bucket(tunable, shape, device), {})[canonical(config)] = reason
        self.hits.clear()

    def refused(self, tunable: Kernel, shape: Shape, device: Device) -> list[Config]:
        return [json.loads(each) for each in list(self._refusals.get(_bucket(tunable, shape, device), ()))]

    def can_be_tuned(self, tunable: Kernel, device: Device) -> bool:
        """Whether a miss may reach a worker that has the kernel."""
        if not (self.library.url and miss_reporter.are_reported() and tunable.has_inputs):
            return False
        try:
            first = self.library.shelf(device, may_wait=not is_capturing()).sources[0]
        except Exception:  # `choose` has warned of it.
            return False
        known = (spec.name for sheet in first.sheets for spec in sheet.head.kernels)
        return first.name == SERVICE and (first.trouble is not None or tunable.name in known)

    def _choose(self, tunable: Kernel, shape: Shape, device: Device, survivors: Sequence[Config] | None) -> Choice:
        bucket, shelf = _bucket(tunable, shape, device), self.shelf(tunable, shape, device)
        rejected: list[Rejection] = []
        for match, winner, objection in shelf.ranking(tunable.spec, shape, device, tunable.build):
            if not (reason := objection or self._objection(bucket, shape, winner.config, survivors)):
                return Choice(answer_of(match, winner, tunable.spec, shape), winner, rejected, shelf)
            rejected.append(Rejection(match, winner, reason))
        return Choice(Answer(tunable.name, Match.DEFAULT), None, rejected, shelf)

    def _fallback(self, tunable: Kernel, shape: Shape, device: Device) -> Config:
        """Listing a whole space takes milliseconds, so that is done only if the default has failed."""
        default = tunable.default(shape)
        try:
            has_failed = failures_of(tunable, default, device, self.shelf(tunable, shape, device))
        except Exception:  # `choose` has warned of it.
            return default
        return self.fallbacks(tunable, shape, device, tunable.configs(shape))[0] if has_failed else default

    def _warn_of(self, tunable: Kernel, error: Exception) -> None:
        """No fault of the lookup itself need reach the program, which then runs as it would untuned."""
        if not self._has_warned:
            self._has_warned = True
            warn(f"tiletune uses default configs, as a lookup for {tunable.name} failed: {error!r}")

    def _objection(
        self, bucket: Bucket, shape: Shape, config: Config, survivors: Sequence[Config] | None
    ) -> str | None:
        tunable = bucket[0]
        if survivors is None or config not in survivors:
            if rejection := tunable.rejection(config, shape):
                return rejection
            if survivors is not None:
                return "it is pruned"
        refusal = self._refusals.get(bucket, {}).get(canonical(config))
        return refusal and f"Triton refused it: {refusal}"


def _bucket(tunable: Kernel, shape: Shape, device: Device) -> Bucket:
    return tunable, device, canonical(tunable.spec.bucket(shape))
