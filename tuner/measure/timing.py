"""Times launches on the GPU, by replaying a graph of them, so that the host's time is left out."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tiletune.client.device import probe
from tiletune.core.devices import Device
from tiletune.core.limits import SHORTEST_US
from tiletune.tuner.checking.copies import copy_inputs, input_bytes, restore

MOST_LAUNCHES = 128
# An input is used again only after other inputs have filled the last-level cache this many times.
_ROTATION_IN_CACHES = 3
# torch reports only L2, behind which these have an Infinity Cache of up to so many MiB.
_CACHE_BEHIND_L2 = {"gfx94": 256, "gfx95": 256, "gfx103": 128, "gfx110": 96, "gfx115": 32, "gfx120": 64}
_SPACER_SAMPLES = 9
_MOST_BYTES_OF_COPIES = 2**30
_MOST_MEMORY_FOR_ROTATION = 1 / 8
_IDLE_SECONDS = 0.5
_WARM_UP_SECONDS = 0.03

host_seconds = time.perf_counter


class Uncapturable(Exception):
    """The launcher does something that a graph cannot hold, such as reading a result on the host."""


class LaunchBatch(NamedTuple):
    """Launches that are timed together."""

    run: Callable[[], object]
    launches: int
    spacers_us: float = 0.0
    """What the kernels between the launches take by themselves."""


def last_level_cache(device: Device) -> int:
    """Its size in bytes."""
    behind = (size * 2**20 for family, size in _CACHE_BEHIND_L2.items() if (device.arch or "").startswith(family))
    return max([device.l2_bytes or 0, *behind])


def cold_copies(size: int, moved_bytes: float, cache_bytes: int, memory: int) -> tuple[int, bool]:
    """How many copies of inputs of `size` bytes to rotate over, and whether a turn through them empties the cache."""
    wanted = math.ceil(_ROTATION_IN_CACHES * cache_bytes / max(1, min(size, moved_bytes)))
    affordable = max(1, int(_MOST_MEMORY_FOR_ROTATION * memory / size))
    return min(wanted, affordable), wanted <= affordable


class Timer:
    """`method` is `graph`, `events` or `interpreter`.

    With a `cold` cache each launch finds its inputs only in memory; with a `warm` one all launches share one copy.
    Inputs that are written to are a fresh copy for each launch, restored outside the timed region.
    `moved_bytes` is what one launch moves, which matters where it reads only a little of large inputs.
    """

    def __init__(
        self, inputs: Sequence[Any], method: str, cache: str, mutates: Sequence[int] = (), moved_bytes: float = math.inf
    ) -> None:
        self.method, self._original, self._mutates = method, inputs, mutates
        self._may_reuse_copies = not mutates and method != "interpreter"
        self._flush: torch.Tensor | None = None
        self._pool_holder: torch.cuda.CUDAGraph | None = None
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._last_busy = 0.0
        self._spacers_us: dict[int, float] = {}
        size, copies = max(1, input_bytes(inputs)), 1
        if method != "interpreter":
            self._stream = torch.cuda.Stream()
            self._spacer = torch.zeros(256, device="cuda").neg_
            self._spacer()  # Its code is loaded now, and not during a capture.
            if cache == "cold":
                cache_bytes = last_level_cache(probe())
                memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
                self._flush = torch.zeros(2 * cache_bytes // 4, device="cuda")
                copies, are_enough = cold_copies(size, moved_bytes, cache_bytes, memory)
                # With too few, a sample ends before it returns to the first, and the cache is flushed for the next.
                self._may_reuse_copies &= are_enough
            if mutates:
                copies = max(copies, _MOST_BYTES_OF_COPIES // size)
        self.copies = [copy_inputs(inputs) for _ in range(max(1, min(copies, MOST_LAUNCHES)))]

    def launches_for(self, microseconds: float, each_us: float) -> int:
        """How many launches fill a sample of about this length."""
        most = MOST_LAUNCHES if self._may_reuse_copies else len(self.copies)
        return max(1, min(most, math.ceil(microseconds / each_us)))

    def prepare(self, call: Callable[..., object], launches: int) -> LaunchBatch:
        """`call` has run before, so it compiles nothing."""

        def run() -> None:
            for launch in range(launches):
                call(*self.copies[launch % len(self.copies)])

        return LaunchBatch(self._capture(run).replay if self.method == "graph" else run, launches)

    def prepare_between(self, call: Callable[..., object], launches: int) -> LaunchBatch:
        """Like `prepare`, with an ordinary kernel before and after each launch of a graph, whose time is taken off.

        A launch then cannot overlap its own next one, which it never meets in a model.
        """
        if self.method != "graph":
            return self.prepare(call, launches)

        def spaced(action: Callable[..., object]) -> LaunchBatch:
            def run() -> None:
                self._spacer()
                for launch in range(launches):
                    action(*self.copies[launch % len(self.copies)])
                    self._spacer()

            return LaunchBatch(self._capture(run).replay, launches)

        batch = spaced(call)
        if launches not in self._spacers_us:  # Measured once, so that its noise favours no config.
            alone = self.samples(spaced(lambda *_: None), _SPACER_SAMPLES)
            self._spacers_us[launches] = launches * statistics.median(alone)
        return batch._replace(spacers_us=self._spacers_us[launches])

    def sample(self, batch: LaunchBatch) -> float:
        return self.samples(batch, 1)[0]

    def samples(self, batch: LaunchBatch, count: int, meanwhile: Callable[[], object] = lambda: None) -> list[float]:
        """Microseconds per launch. `meanwhile` is called while the GPU works on them."""
        if self.method == "interpreter":
            return [self._sample_on_host(batch) for _ in range(count)]
        if (now := time.monotonic()) - self._last_busy > _IDLE_SECONDS:
            while time.monotonic() < now + _WARM_UP_SECONDS:
                self._run_untimed(batch)
                torch.cuda.synchronize()
        while len(self._events) < count:
            self._events.append((_ready_event(), _ready_event()))
        # Everything is queued behind an untimed batch, so that the GPU never waits for the host.
        self._run_untimed(batch)
        for start, end in self._events[:count]:
            self._reset(batch)
            if self._flush is not None:
                self._flush.sum()  # Read, not written: evicting dirty lines would slow the launches down.
            start.record()
            batch.run()
            end.record()
        meanwhile()
        torch.cuda.synchronize()
        self._last_busy = time.monotonic()
        totals = [start.elapsed_time(end) * 1e3 - batch.spacers_us for start, end in self._events[:count]]
        # Digits below a nanosecond say nothing, and would be half of a stored trial.
        return [max(round(total / batch.launches, 3), SHORTEST_US) for total in totals]

    def _sample_on_host(self, batch: LaunchBatch) -> float:
        self._reset(batch)
        started = host_seconds()
        batch.run()
        return max((host_seconds() - started) * 1e6 / batch.launches, SHORTEST_US)

    def _run_untimed(self, batch: LaunchBatch) -> None:
        self._reset(batch)
        batch.run()

    def _reset(self, batch: LaunchBatch) -> None:
        for copy in self.copies[: batch.launches] if self._mutates else ():
            restore(copy, self._original, self._mutates)

    def _capture(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph() would empty the allocator's cache each time, which takes longer than the timing.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool_holder.pool() if self._pool_holder else None)
            try:
                run()
                graph.capture_end()
            except Exception as error:
                with contextlib.suppress(Exception):
                    graph.capture_end()
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise Uncapturable(str(error)) from error
        # Graphs never overlap and their results are dropped, so one pool serves them all.
        self._pool_holder = self._pool_holder or graph
        return graph


def _ready_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()  # torch creates the driver's event on first use, which must not happen while timing.
    return event
