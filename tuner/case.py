"""One shape in the measuring process: its inputs, its expected result and its stopwatch."""

import functools
from typing import Any

import torch

from tiletune.client.declaration import Tunable
from tiletune.core.records import Status, Trial
from tiletune.core.values import Config, Shape, canonical
from tiletune.tuner.checking import find_difference, poisoned_allocations
from tiletune.tuner.compiling import watch_launches
from tiletune.tuner.inputs import address, copy_inputs, first_changed, restore, same_bytes
from tiletune.tuner.nests import map_tensors, tensors
from tiletune.tuner.timing import Burst, Stopwatch

SEARCH_SAMPLE_US = 200
SEARCH_LAUNCHES = 32
SEARCH_SAMPLES = 7
# A config this much slower than the best so far gets no more than two samples.
CLEAR_LOSS = 1.25
FINALS_SAMPLE_US = 600


class Case:
    """One shape's inputs and expected result."""

    def __init__(self, tunable: Tunable, shape: Shape, device: torch.device, seed: int, method: str) -> None:
        self.tunable, self.shape, self._method = tunable, shape, method
        torch.manual_seed(seed)
        with poisoned_allocations():
            self._inputs = list(tunable.make_inputs(shape, device))
        self.scratch = copy_inputs(self._inputs)
        self.finalists: dict[str, Burst] = {}
        self._launches, self._best_us = 0, float("inf")

    def set_up(self) -> None:
        self._run_reference()
        if not tensors(self._expected) and not self._updated:
            raise ValueError("the reference returns and updates no tensor, so there is nothing to check")
        # An input that is None for this shape needs no fresh copies.
        written = [position for position in self.tunable.mutates if tensors(self._inputs[position])]
        self.stopwatch = Stopwatch(self._inputs, self._method, self.tunable.cache, written)
        self.scratch = self.stopwatch.copies[0]

    def check(self, config: Config) -> Trial:
        restore(self.scratch, self._inputs, range(len(self._inputs)))
        with watch_launches(dry=False) as seen, poisoned_allocations():
            result = self.tunable.launch(config, *self.scratch)
        if self._difference(result):
            # An earlier config may have written over the expected result; this one must not be blamed for that.
            self._run_reference()
            if difference := self._difference(result):
                return Trial(config, Status.WRONG, reason=difference)
        return self.damage(config) or Trial(config, Status.OK, shared_memory=seen.shared_memory)

    def damage(self, config: Config) -> Trial | None:
        position = first_changed(self.scratch, self._inputs, self.tunable.mutates)
        if position is None:
            return None
        return Trial(config, Status.WRONG, reason=f"it wrote to input {position}, which is not declared in `mutates`")

    def search_samples(self, config: Config) -> list[float]:
        watch, call = self.stopwatch, functools.partial(self.tunable.launch, config)
        if self._method == "interpreter":
            return [watch.sample(watch.prepare(call, 1))]
        if not self._launches:
            # Fixed for the shape, so that a graph's own overhead weighs the same on every config.
            each_us = min(watch.samples(watch.prepare(call, 1), 3))
            self._launches = min(SEARCH_LAUNCHES, watch.launches_for(SEARCH_SAMPLE_US, each_us))
        burst = watch.prepare(call, self._launches)
        # After a capture the host is slow to queue the first sample, and the GPU's wait would be timed.
        samples = watch.samples(burst, 3)[1:]
        if min(samples) <= CLEAR_LOSS * self._best_us:
            samples += watch.samples(burst, SEARCH_SAMPLES - 2)
            self._best_us = min(self._best_us, sorted(samples)[SEARCH_SAMPLES // 2])
        return samples

    def enter(self, config: Config, each_us: float) -> list[float]:
        launches = self.stopwatch.launches_for(FINALS_SAMPLE_US, each_us)
        call = functools.partial(self.tunable.launch, config)
        self.finalists[canonical(config)] = self.stopwatch.prepare(call, launches)
        return []

    def _run_reference(self) -> None:
        inputs = copy_inputs(self._inputs)
        # Cloned, as the reference may return a tensor that the launcher can reach.
        self._expected = map_tensors(torch.clone, self.tunable.reference(*inputs))
        self._updated = {
            (position, number): after
            for position in self.tunable.mutates
            for number, after in enumerate(tensors(inputs[position]))
            if not same_bytes(after, tensors(self._inputs[position])[number])
        }

    def _difference(self, result: Any) -> str | None:
        """An input that is written to must match the reference's update of it, unless it is returned."""
        tolerance, returned = self.tunable.tolerance(self.shape), set(map(address, tensors(result)))
        for position in self.tunable.mutates:
            pairs = zip(tensors(self.scratch[position]), tensors(self._inputs[position]), strict=True)
            for number, (now, before) in enumerate(pairs):
                wanted = self._updated.get((position, number), now if address(now) in returned else before)
                if difference := find_difference(now, wanted, tolerance, f"input {position}"):
                    return difference
        return find_difference(result, self._expected, tolerance)
