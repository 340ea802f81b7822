"""Decides which config a launch takes: the winners, best first, and then the fallbacks.

Both kinds of kernel, `resolve`, `explain` and torch.compile's selector all go through `Resolver.candidates`.
"""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tiletune.client import on_miss
from tiletune.client.candidates import Bucket, Candidate, PrunedSpace, Rejection
from tiletune.client.device import is_capturing
from tiletune.client.explanation import explanation_of
from tiletune.client.fallbacks import fallbacks, untuned_order, warn_if_failed
from tiletune.client.kernel import Kernel
from tiletune.client.notices import log, warn
from tiletune.client.on_miss import OnMiss
from tiletune.client.outgrown_tiles import outgrown_tile
from tiletune.client.winners import miss_reporter
from tiletune.client.winners.device_winners import DeviceWinners, WinnerLoader
from tiletune.client.winners.launch_counter import Count
from tiletune.client.winners.refresh import RefreshThread
from tiletune.client.winners.sources import SERVICE, UnreadablePin
from tiletune.compat.errors import is_refusal
from tiletune.core.devices import Device
from tiletune.core.errors import BadInput, NoRightConfig
from tiletune.core.lookup.index import Answer, Match, answer_of
from tiletune.core.lookup.outpaced import OUTPACED
from tiletune.core.misses import Miss
from tiletune.core.values import Config, Shape, canonical

MOST_REMEMBERED = 16384
SHORTEST_PERIOD_SECONDS = 0.1
LONGEST_PERIOD_SECONDS = 86400 * 365

Result = TypeVar("Result")
Refusals = dict[Bucket, dict[str, str]]
"""Why Triton refused a config, by its canonical text."""


class Resolver:
    """What a process has loaded and chosen since its last refresh. Any thread may use it."""

    def __init__(self, loader: WinnerLoader | None = None, refusals: Refusals | None = None) -> None:
        self.hits: dict[Hashable, tuple[Answer, Count]] = {}
        """By whatever the callers have at hand, so that a repeated call costs one lookup."""
        self.plans: dict[Hashable, tuple[Any, ...]] = {}
        """Likewise for decorated kernels, which keep Triton's own objects."""
        self.current_gpu: Callable[[], int] | None = None
        self._loaders = {loader.url: loader} if loader else {}
        self._held: dict[Bucket, DeviceWinners] = {}
        self._refusals = {} if refusals is None else refusals
        self._has_warned, self._made_at = False, time.time()
        self._tunings = on_miss.Tunings(self.forget)

    @property
    def loader(self) -> WinnerLoader:
        url = os.environ.get("TILETUNE_URL") or None
        # Threads may race to fill an entry; `setdefault` makes them agree.
        return self._loaders.get(url) or self._loaders.setdefault(url, WinnerLoader(url, self._made_at))

    def candidates(
        self, kernel: Kernel, shape: Shape, device: Device, pruned: PrunedSpace | None = None, reports: bool = True
    ) -> Iterator[Candidate]:
        """The configs to try, best first. A caller that goes on because Triton refused one calls `refuse` first.

        If it `reports`, anything but an exact winner counts as a miss, and `TILETUNE_ON_MISS` applies. Raises
        `NoRightConfig` where every config is known to be wrong, and `UnreadablePin`. After any other failure the
        program runs as it would untuned.
        """
        choice = on_miss.chosen() if reports else OnMiss.DEFAULT
        bucket, rejected, offered = _bucket(kernel, shape, device), list[Rejection](), set[str]()

        def default() -> Config:
            return kernel.default(shape) if pruned is None else pruned.untuned_order()[0]

        try:
            loaded = self.winners_for(kernel, shape, device)
            for match, winner, objection in loaded.ranking(kernel.spec, shape, device, kernel.build):
                reason = objection or self._objection(bucket, shape, winner.config, pruned, offered)
                if not (reason := reason or outgrown_tile(kernel, winner, shape, default, loaded)):
                    if reports and match is not Match.EXACT:
                        self._report_miss(bucket, shape, rejected)
                    answer = answer_of(match, winner, kernel.spec, shape)
                    yield _announced(Candidate(answer, bucket, winner, tuple(rejected), loaded), kernel, shape, reports)
                    offered.add(canonical(winner.config))
                    reason = self._objection(bucket, shape, winner.config, pruned, offered)
                rejected.append(Rejection(match, winner, str(reason)))
            if reports:
                self._report_miss(bucket, shape, rejected)
            untuned = Candidate(Answer(kernel.name, Match.DEFAULT), bucket, None, rejected, loaded)
        except UnreadablePin:
            raise
        except Exception as error:
            self._warn_of(kernel, error)
            untuned = Candidate(Answer(kernel.name, Match.DEFAULT), bucket, failure=repr(error))
        if any(each.reason == OUTPACED for each in rejected):
            choice = OnMiss.DEFAULT  # There was a winner to borrow.
        just_refused = offered & self._refusals.get(bucket, {}).keys()
        if choice is OnMiss.ERROR and offered == just_refused:
            trouble = untuned.failure or (untuned.loaded and untuned.loaded.sources[0].trouble)
            raise on_miss.no_winner(kernel, shape, device, rejected, trouble)
        if choice is OnMiss.TUNE and offered == just_refused and bucket not in self._tunings.tried:
            if not is_capturing() and (pruned.has_data if pruned else kernel.has_inputs):
                again = functools.partial(self.candidates, kernel, shape, device, pruned)
                self._tunings.tune(bucket, shape, pruned, self.loader.url, lambda: next(again(reports=False)))
                yield from again()
                return
            untuned = untuned._replace(is_stopgap=True)
        fitted, configs = (
            (None, pruned.untuned_order())
            if pruned is not None
            else untuned_order(kernel, shape, device, untuned.loaded)
        )
        for config in self.fallbacks(kernel, shape, device, configs):
            if canonical(config) not in just_refused:
                candidate = untuned._replace(answer=Answer(kernel.name, Match.DEFAULT, config, fitted=config is fitted))
                yield _announced(candidate, kernel, shape, reports)

    def launch_first(
        self, candidates: Iterable[Candidate], prepare: Callable[[Candidate], Callable[[], Result]]
    ) -> tuple[Candidate, Result]:
        """Launches the first candidate that Triton accepts. `prepare` gives the call that launches one.

        If Triton refuses all, this raises what an untuned launch would.
        """
        errors: list[tuple[bool, Exception]] = []
        for candidate in candidates:
            launch = prepare(candidate)
            try:
                return candidate, launch()
            except Exception as error:
                if not is_refusal(error):
                    raise
                self.refuse(candidate, error)
                errors.append((candidate.winner is not None, error))
        raise min(errors, key=lambda each: each[0])[1]

    def refuse(self, candidate: Candidate, reason: object) -> None:
        """Notes that Triton would not compile or load it, so that later launches of its bucket pass it by."""
        if candidate.winner is not None:
            warn(f"tiletune skips {candidate.config} for {candidate.answer.kernel}: {reason}")
        if candidate.bucket is not None:
            self._refusals.setdefault(candidate.bucket, {})[canonical(candidate.config)] = str(reason) or repr(reason)
            self.hits.clear()

    def fallbacks(self, kernel: Kernel, shape: Shape, device: Device, configs: Sequence[Config]) -> Iterator[Config]:
        """`configs` in the order in which a launch without a winner tries them, less those known to be wrong."""
        try:
            known: DeviceWinners | None = (loaded := self.winners_for(kernel, shape, device))
            ordered = fallbacks(kernel, shape, device, configs, loaded)
        except (UnreadablePin, NoRightConfig):
            raise
        except Exception as error:
            self._warn_of(kernel, error)
            known, ordered = None, list(configs)
        if refused := self._refusals.get(_bucket(kernel, shape, device)):
            # One that was refused before comes later, as other arguments may have been the cause.
            ordered.sort(key=lambda config: canonical(config) in refused)
        for config in ordered:
            if known is not None:
                warn_if_failed(kernel, shape, device, config, known)
            yield config

    def winners_for(self, kernel: Kernel, shape: Shape, device: Device) -> DeviceWinners:
        """The device's winners and faults, as this shape's bucket sees them."""
        if (loaded := self._tunings.loaded.get((kernel.name, device))) is not None:
            return loaded
        if (loaded := self._held.get(bucket := _bucket(kernel, shape, device))) is None:
            loaded = self._load(device)
            # A bucket that was resolved during a capture keeps that config when the service's winners arrive.
            if not self.loader.is_final(loaded):
                loaded = self._held.setdefault(bucket, loaded)
        return loaded

    def has_faults(self, kernel: Kernel, device: Device) -> bool:
        """Whether any are known of a kernel of this name."""
        try:
            return kernel.name in (self._tunings.loaded.get((kernel.name, device)) or self._load(device)).faults
        except UnreadablePin:
            raise
        except Exception as error:
            self._warn_of(kernel, error)
            return False

    def can_be_tuned(self, kernel: Kernel, device: Device) -> bool:
        """Whether a miss may reach a worker that has the kernel."""
        if not (
            self.loader.url and miss_reporter.are_reported() and (kernel.has_inputs or miss_reporter.are_described())
        ):
            return False
        try:
            first = self._load(device).sources[0]
        except Exception:  # `candidates` has warned of it.
            return False
        known = (spec.name for snapshot in first.snapshots for spec in snapshot.head.kernels)
        return first.name == SERVICE and (first.trouble is not None or kernel.name in known)

    def forget(self) -> None:
        """The next launches choose again, among the same winners."""
        self.hits.clear()
        self.plans.clear()

    def reloaded(self) -> "Resolver | None":
        """One with today's winners that knows the same refusals. None if there is nothing new."""
        loader = self.loader.reloaded()
        return None if loader is None else Resolver(loader, self._refusals)

    def _load(self, device: Device) -> DeviceWinners:
        return self.loader.load(device, may_wait=not is_capturing())

    def _objection(
        self, bucket: Bucket, shape: Shape, config: Config, pruned: PrunedSpace | None, offered: set[str]
    ) -> str | None:
        if pruned is None:
            if rejection := bucket.kernel.rejection(config, shape):
                return rejection
        elif not pruned.allows(config):
            return bucket.kernel.rejection(config, shape) or "it is pruned"
        if refusal := self._refusals.get(bucket, {}).get(text := canonical(config)):
            return f"Triton refused it: {refusal}"
        return "a compiled graph cannot hold it" if text in offered else None

    def _report_miss(self, bucket: Bucket, shape: Shape, rejected: Sequence[Rejection]) -> None:
        is_unusable = any(each.match is Match.EXACT for each in rejected)
        miss = Miss(bucket.kernel.name, bucket.device.name, dict(shape), bucket.kernel.build, is_unusable)
        miss_reporter.report(self.loader.url, bucket.axes, miss)

    def _warn_of(self, kernel: Kernel, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"tiletune uses default configs, as a lookup for {kernel.name} failed: {error!r}")


current_resolver = Resolver()
"""A refresh replaces it, so read it through the module each time."""
_refresh_thread: RefreshThread | None = None


def refresh(every: float | None = None) -> None:
    """Makes later launches load the winners again. Captured graphs keep their configs.

    Args:
        every: If given, a background thread also reloads the winners each time that many seconds have passed.
            0 stops that thread.

    Raises:
        BadInput: `every` is neither 0 nor between 0.1 seconds and a year.
    """
    global current_resolver, _refresh_thread
    if every is not None:
        if every and not SHORTEST_PERIOD_SECONDS <= every <= LONGEST_PERIOD_SECONDS:
            raise BadInput(f"`every` must be 0, or seconds from {SHORTEST_PERIOD_SECONDS} to a year, not {every}")
        if _refresh_thread is not None:
            _refresh_thread.stop()
        _refresh_thread = RefreshThread(every, _reload) if every else None
    current_resolver = Resolver()
    miss_reporter.forget()


def remember(table: dict[Hashable, Result], key: Hashable, value: Result) -> None:
    """Adds to a resolver's `hits` or `plans`, which must not grow without end."""
    if len(table) >= MOST_REMEMBERED:
        table.clear()
    with contextlib.suppress(TypeError):  # An axis may be given as an array, which cannot be hashed.
        table[key] = value


def _announced(candidate: Candidate, kernel: Kernel, shape: Shape, reports: bool) -> Candidate:
    if reports and log.isEnabledFor(logging.DEBUG):
        log.debug("%s", explanation_of(kernel.spec, shape, candidate))
    if reports and (thread := _refresh_thread):
        thread.ensure_running()
    return candidate


def _bucket(kernel: Kernel, shape: Shape, device: Device) -> Bucket:
    return Bucket(kernel, device, canonical(kernel.spec.bucket(shape)))


def _reload() -> None:
    global current_resolver
    old = current_resolver
    if (new := old.reloaded()) and current_resolver is old:
        current_resolver = new


if hasattr(os, "register_at_fork"):
    # A child's first launch then takes the slow way, which starts a refreshing thread of its own.
    os.register_at_fork(after_in_child=lambda: current_resolver.forget())
