"""The strategy that learns: a surrogate model chooses among local moves and among configs from the whole space."""

import functools
import math
import random
from collections.abc import Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from tiletune.core.values import Config
from tiletune.tuner.search.encoding import EncodedSpace, Floats, Indices

_RESULTS_BEFORE_MODEL = 8
_LEADERS = 4
# These bound the cost of an ask, whatever the size of the space and the number of results.
_MAX_TRAINING_RESULTS = 128
_MAX_PENDING = 32
_CANDIDATES_PER_SOURCE = 600
_CANDIDATES_TO_SPREAD = 200


@functools.cache
def load_model() -> ThreadpoolController:
    """Imports the model's libraries, which takes a second that a short search need not spend.

    Returns their thread pools: finding those takes milliseconds, so it is done once.
    """
    import tiletune.tuner.search.surrogate  # noqa: F401

    return ThreadpoolController()


class Learned:
    """The hints, then a spread of configs until there is enough to learn from, then the model's choices."""

    def __init__(self, configs: Sequence[Config], seed: int, hints: Sequence[int] = ()) -> None:
        self._space = EncodedSpace(configs)
        self._random = np.random.default_rng(random.Random(seed).getrandbits(64))  # numpy refuses negative seeds.
        self._hints = list(dict.fromkeys(hints))
        self._untried = np.ones(len(configs), dtype=bool)
        self._pending: list[int] = []
        self._speeds: dict[int, float] = {}
        self._picks = 0

    def tell(self, index: int, time: float | None) -> None:
        self._untried[index] = False
        # A timer too coarse for the kernel can report zero.
        self._speeds[index] = 0.0 if time is None or math.isnan(time) else 1 / max(time, 1e-12)

    def ask(self, count: int) -> list[int]:
        self._pending = [index for index in self._pending if index not in self._speeds]
        batch = self._hand_out([hint for hint in self._hints if self._untried[hint]][:count])
        untried = np.flatnonzero(self._untried)
        missing = min(count - len(batch), len(untried))
        if missing <= 0:
            return batch
        if len(self._speeds) < _RESULTS_BEFORE_MODEL or len(set(self._speeds.values())) == 1:
            return batch + self._hand_out(self._spread(untried, missing))
        # The matrices are small, and BLAS threads would only fight the compilers for cores.
        with load_model().limit(limits=1):
            return batch + self._hand_out(self._choose(untried, missing))

    def _hand_out(self, indices: list[int]) -> list[int]:
        self._untried[indices] = False
        self._pending += indices
        return indices

    def _spread(self, untried: Indices, count: int) -> list[int]:
        """Configs that share few values with earlier ones and with each other, so that every value is seen early."""
        candidates = self._sample(untried, min(len(untried), count + _CANDIDATES_TO_SPREAD))
        overlap = np.zeros(len(candidates))
        for earlier in [*self._speeds, *self._pending][-_MAX_TRAINING_RESULTS:]:
            overlap += self._space.values_shared_with(earlier, candidates) ** 2
        chosen = []
        for _ in range(count):
            position = overlap.argmin()
            chosen.append(int(candidates[position]))
            overlap += self._space.values_shared_with(chosen[-1], candidates) ** 2
            overlap[position] = np.inf
        return chosen

    def _choose(self, untried: Indices, count: int) -> list[int]:
        """The highest expected improvements: in turn among the fastest config's nearest neighbours, and anywhere."""
        from tiletune.tuner.search.surrogate import Forecast

        tried, scores = self._training_results()
        pending = np.array(self._pending[-_MAX_PENDING:], dtype=np.intp)
        candidates = np.concatenate([pending, self._candidates(untried, tried[:_LEADERS], count)])
        forecast = Forecast(self._space.features(tried), scores, self._space.features(candidates))
        for position in range(len(pending)):
            forecast.assume_tried(position)

        changes = self._space.changes_from(tried[0], candidates)
        available = self._untried[candidates]
        chosen = []
        for _ in range(count):
            is_local_move = self._picks % 2 == 0
            allowed = available & (changes == changes[available].min()) if is_local_move else available
            position = int(np.where(allowed, forecast.expected_improvement(), -np.inf).argmax())
            forecast.assume_tried(position)
            available[position] = False
            chosen.append(int(candidates[position]))
            self._picks += 1
        return chosen

    def _training_results(self) -> tuple[Indices, Floats]:
        """Configs and their scores, fastest first. Of too many, the best and an even spread of the rest are kept."""
        indices = np.fromiter(self._speeds.keys(), np.intp)
        speeds = np.fromiter(self._speeds.values(), np.float64)
        order = np.argsort(-speeds, kind="stable")
        if len(order) > _MAX_TRAINING_RESULTS:
            half = _MAX_TRAINING_RESULTS // 2
            order = order[np.concatenate([np.arange(half), np.linspace(half, len(order) - 1, half, dtype=np.intp)])]
        return indices[order], _scores(speeds)[order]

    def _candidates(self, untried: Indices, leaders: Indices, count: int) -> Indices:
        """The configs nearest to the leaders and a sample of all, shuffled so that ties favour no part of the space."""
        size = max(_CANDIDATES_PER_SOURCE, count)
        if len(untried) > 2 * size:
            changes = np.min([self._space.changes_from(leader, untried) for leader in leaders], axis=0)
            nearest = np.argpartition(changes + self._random.random(len(untried)), size)[:size]
            untried = np.union1d(untried[nearest], self._sample(untried, size))
        return self._random.permutation(untried)

    def _sample(self, indices: Indices, count: int) -> Indices:
        return self._random.choice(indices, count, replace=False)


def _scores(speeds: Floats) -> Floats:
    """Speeds with the slower half levelled, failures included: how bad a bad config is says little about the best."""
    runner_up = speeds[speeds < speeds.max()].max()  # Caps the level, so that the scores vary even if most are tied.
    scores: Floats = np.maximum(speeds, min(np.median(speeds), runner_up)) / speeds.max()
    return scores
