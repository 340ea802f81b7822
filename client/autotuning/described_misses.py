"""Follows a kernel's launches after a miss, and reports those that differ, as one winner will serve them all.

A hit tells launches apart only by their key. So for a while after a miss the key also has their layout, and a new
layout takes the slow way, where it is described.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from tiletune.client import resolver
from tiletune.client.autotuning.frames import launching_frame
from tiletune.client.autotuning.keys import KeyFunctions
from tiletune.client.autotuning.launch import Launch
from tiletune.client.autotuning.space import as_scalar
from tiletune.client.candidates import Bucket, Candidate
from tiletune.client.device import is_capturing
from tiletune.client.notices import log
from tiletune.client.winners import miss_reporter
from tiletune.core.launch_kinds import ALIGNMENT, MOST_ALIKE_LAUNCHES, MOST_LAUNCHES_PER_BUCKET
from tiletune.core.lookup.index import Match
from tiletune.core.misses import Miss

MOST_FOLLOWED_LAUNCHES = 100_000
MOST_LAYOUTS = 1024
"""These two count from a kernel's latest miss of a new bucket."""
MOST_BUCKETS = 256


@dataclass
class _Reported:
    """Of one bucket."""

    generation: int
    signatures: set[str] = field(default_factory=set)
    kinds: set[Hashable] = field(default_factory=set)


class MissDescriber:
    """Of one kernel. `on_change` is called when `is_following` has changed, so that its keys are made anew."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change, self.is_following, self._has_integers = on_change, False, False
        self._reported: dict[Bucket, _Reported] = {}
        self._layouts: Counter[Hashable] = Counter()
        self._launches = 0

    def consider(self, launch: Launch, candidate: Candidate) -> None:
        """Call it before each launch that was looked up. No failure here reaches the program."""
        if (bucket := candidate.bucket) is None or launch.kernel.has_inputs or not miss_reporter.are_described():
            return
        url, reported = resolver.current_resolver.loader.url, self._reported.get(bucket)
        is_due = reported.generation != miss_reporter.generation if reported else len(self._reported) < MOST_BUCKETS
        if url and is_due and candidate.answer.match is not Match.EXACT:
            self._reported[bucket] = reported = _Reported(miss_reporter.generation)
            self._follow(True)
        if url and reported and len(reported.signatures) < MOST_LAUNCHES_PER_BUCKET and not is_capturing():
            try:
                self._report(url, launch, bucket)
            except Exception as error:
                log.debug("tiletune could not describe a launch of %s: %s", launch.kernel.name, type(error).__name__)

    def with_layout(self, keys: KeyFunctions) -> KeyFunctions:
        def key(*args: Any, **kwargs: Any) -> Hashable:
            return keys.of_launch(*args, **kwargs), self._layout_of((*args, *kwargs.values()))

        return KeyFunctions(key, lambda key: None, keys.ranged_values)

    def _layout_of(self, values: tuple[Any, ...]) -> Hashable:
        frame = launching_frame()
        # A launch that is being captured cannot be described, so the next one like it has to count as new.
        layout = id(frame.f_code), frame.f_lasti, is_capturing(), _layout(values, [])
        self._layouts[layout] = count = self._layouts[layout] + 1
        self._launches += 1
        if self._launches > MOST_FOLLOWED_LAUNCHES or len(self._layouts) > MOST_LAYOUTS:
            self._follow(False)
        # A warm-up's integers are often dummies, so they are read again at ever longer intervals.
        return layout, self._has_integers and (count // 2).bit_length()

    def _follow(self, is_wanted: bool) -> None:
        self._launches, self._layouts = 0, Counter()
        if is_wanted != self.is_following:
            self.is_following = is_wanted
            self._on_change()

    def _report(self, url: str, launch: Launch, bucket: Bucket) -> None:
        from tiletune.client.autotuning import describing

        kernel, signatures, kinds = launch.kernel, self._reported[bucket].signatures, self._reported[bucket].kinds
        self._has_integers = bool(describing.shared_integers(kernel))
        description = describing.describe_arguments(launch)
        if len(signatures) >= MOST_ALIKE_LAUNCHES and description.kinds() <= kinds:
            return
        description = describing.with_grids(description, launch)
        if (signature := description.signature()) not in signatures:
            signatures.add(signature)
            kinds.update(description.kinds())
            text = describing.as_text(description)
            miss = Miss(kernel.name, bucket.device.name, dict(launch.shape), kernel.build, description=text)
            miss_reporter.report(url, f"{bucket.axes} {signature}", miss)


def _layout(value: Any, storages: list[int]) -> Hashable:
    if (kind := type(value)) is tuple:
        return tuple([_layout(each, storages) for each in value])
    if kind.__name__ not in ("Tensor", "Parameter"):  # Any other tensor is refused, whatever its layout.
        return value if kind in (int, float, bool, str) else as_scalar(value)
    address = value.data_ptr()
    storages.append(base := address - value.storage_offset() * value.itemsize)
    return value.shape, value.stride(), address % ALIGNMENT == 0, storages.index(base)
