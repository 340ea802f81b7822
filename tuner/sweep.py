"""Tunes one shape: a search, then finals."""

import dataclasses
import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from tiletune.client.declaration import Tunable
from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.records import Finals, Problem, Run, Status, Trial, Winner
from tiletune.core.results import Results
from tiletune.core.values import Config, Shape, describe
from tiletune.tuner.ledger import Ledger
from tiletune.tuner.runner import Runner, check_hash
from tiletune.tuner.search import DEFAULT_STRATEGY, STRATEGIES, strategy_named
from tiletune.tuner.search.ordered import Backwards
from tiletune.tuner.shapes import awkward_twin, calling_declaration

# Spaces have lone optima that only a wide search finds. Once a neighbour has found them, its hints pass them on.
FIRST_BUDGET = 128
HINTED_BUDGET = 64
FINALS_ROUNDS = 21
INTERPRETER_ROUNDS = 3
_LONGEST_QUEUE = 256
_LEARNING_QUEUE = (4, 16)


@dataclass(frozen=True)
class Options:
    strategy: str = DEFAULT_STRATEGY
    budget: int | None = None
    """Configs per shape, counting those measured before. None: the default, or all for `exhaustive` and `seconds`."""
    seconds: float | None = None
    """For the search of each shape."""
    seed: int = 0
    fresh: bool = False

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            strategy_named(self.strategy)  # Raises, naming the choices.
        if self.budget is not None and self.budget < 1:
            raise BadInput(f"the budget must be at least 1 config, not {self.budget}")
        if self.seconds is not None and not self.seconds > 0:
            raise BadInput(f"the time budget must be above 0 seconds, not {self.seconds}")

    def configs_to_try(self, available: int, hinted: bool) -> int:
        unlimited = self.strategy == "exhaustive" or self.seconds is not None
        return min(available, self.budget or (available if unlimited else HINTED_BUDGET if hinted else FIRST_BUDGET))


@dataclass(frozen=True)
class Outcome:
    winner: Winner
    default: Config
    statuses: dict[str, int]
    """Of every config tried so far, in this run or before."""
    measured: int
    """Trials that this run added, finals included."""
    seconds: float


class Observer:
    """Follows a sweep. Any method may raise to stop it."""

    def advanced(self, done: int, total: int) -> None: ...

    def waiting_for_card(self) -> None: ...

    def poll(self) -> None: ...


class Sweep:
    def __init__(
        self,
        tunable: Tunable,
        problem: Problem,
        run: Run,
        results: Results,
        new_runner: Callable[[Shape, int], Runner],
        options: Options,
        observer: Observer,
    ) -> None:
        self._tunable, self._problem, self._run, self._results = tunable, problem, run, results
        self._new_runner, self._options, self._observer = new_runner, options, observer
        shape, history, check_of = problem.shape, results.history(problem), functools.partial(check_hash, tunable)
        with calling_declaration(tunable):
            self._check = check_of(shape)
            self._ledger = Ledger(tunable.configs(shape), shape, history, check_of, options.fresh)
        self._runner = new_runner(problem.shape, options.seed)
        self._measured = 0

    def run(self, compilers: int) -> Outcome:
        started = time.monotonic()
        try:
            self._search(compilers)
        finally:
            self._runner.abandon()
        finals = (None if self._measured else self._ledger.standing_finals()) or self._hold_finals()
        winner = self._results.add_finals(self._problem, self._run, finals, self._ledger.outdated_checks)
        if winner is None:
            subject = f"{self._tunable.name} {describe(self._problem.shape)}"
            raise TiletuneError(f"the finalists of {subject} were found faulty, or withdrawn, meanwhile; tune it again")
        statuses = Counter(trial.status.value for trial in self._ledger.latest.values())
        return Outcome(winner, finals.default, dict(statuses), self._measured, time.monotonic() - started)

    def _search(self, compilers: int) -> None:
        ledger, runner, options = self._ledger, self._runner, self._options
        hints = [i for config in self._results.hints(self._problem) if (i := ledger.index(config)) is not None]
        # The neighbour whose hints cut an earlier search short may be gone by now.
        total = options.configs_to_try(len(ledger.configs), bool(hints or ledger.standing_finals()))
        first = [0] if 0 not in ledger.latest else []
        unspent = total - len(ledger.latest) - len(first)
        first += ledger.worth_retrying()
        if not first and unspent <= 0:
            return
        deadline = time.monotonic() + (options.seconds or float("inf"))
        for index in first:
            runner.submit(ledger.configs[index])

        # Where everything will be tried, there is nothing to learn, and the queue can be long.
        tries_all = total == len(ledger.configs) and options.seconds is None
        queue = _LONGEST_QUEUE if tries_all else max(_LEARNING_QUEUE[0], min(compilers, _LEARNING_QUEUE[1]))
        strategy = (Backwards if tries_all else strategy_named(options.strategy))(ledger.configs, options.seed, hints)
        for index in ledger.latest:
            strategy.tell(index, ledger.time_us(index))

        while time.monotonic() < deadline or 0 not in ledger.latest:
            # Asking for half a queue at a time keeps the compilers busy while results come in.
            while unspent > 0 and runner.pending <= queue // 2:
                asked = strategy.ask(min(unspent, queue - runner.pending))
                unspent = unspent if asked else 0
                for index in (index for index in asked if index not in first):
                    runner.submit(ledger.configs[index])
                    unspent -= 1
            if not runner.pending:
                break
            trial = self._record(runner.next_trial())
            if (tried := ledger.index(trial.config)) is not None:
                strategy.tell(tried, ledger.time_us(tried))
            self._observer.advanced(min(len(ledger.latest), total), total)

    def _hold_finals(self) -> Finals:
        """Whenever a finalist fails, the next best takes its place."""
        ledger, vetted = self._ledger, set[int]()
        rounds = INTERPRETER_ROUNDS if self._runner.method == "interpreter" else FINALS_ROUNDS
        while finalists := ledger.finalists():
            if untried := [index for index in finalists if index not in ledger.latest]:
                self._measure(untried)
            elif unvetted := [index for index in finalists if index not in vetted]:
                self._vet(unvetted)
                vetted.update(unvetted)
            else:
                configs = [ledger.configs[index] for index in finalists]
                trials = self._runner.race(configs, ledger.time_us(finalists[0]) or 1, rounds)
                if trials[0].status is Status.OK:
                    self._measured += len(trials)
                    incumbent = None if ledger.incumbent is None else ledger.configs[ledger.incumbent]
                    return Finals(tuple(self._complete(trial) for trial in trials), ledger.configs[0], incumbent)
                self._record(trials[0])
        raise TiletuneError(self._failures())

    def _measure(self, indices: list[int]) -> None:
        for index in indices:
            self._runner.submit(self._ledger.configs[index])
        while self._runner.pending:
            self._record(self._runner.next_trial())

    def _vet(self, indices: list[int]) -> None:
        """Checks configs on other random inputs, and on an awkward shape of the bucket that they would serve."""
        twin = awkward_twin(self._tunable, self._problem.shape)
        runner = self._new_runner(twin, self._options.seed + 1)
        with calling_declaration(self._tunable):
            suited = [c for index in indices if self._tunable.allows(c := self._ledger.configs[index], twin)]
        for config in suited:
            runner.submit(config)
        while runner.pending:
            trial = runner.next_trial(timed=False)
            if trial.status is not Status.OK:
                self._record(dataclasses.replace(trial, reason=f"on {describe(twin)}: {trial.reason}"))
        self._runner.unload()

    def _complete(self, trial: Trial) -> Trial:
        shape = self._problem.shape
        return dataclasses.replace(
            trial, bytes=self._tunable.bytes(shape), flops=self._tunable.flops(shape), check=self._check
        )

    def _record(self, trial: Trial) -> Trial:
        trial = dataclasses.replace(self._complete(trial), overrules=self._ledger.overrules(trial))
        self._results.add_trials(self._problem, self._run, [trial])
        self._ledger.note(trial)
        self._measured += 1
        return trial

    def _failures(self) -> str:
        reasons = Counter(
            f"{trial.status}: {trial.reason}"
            if trial.reason
            else "ok here, but faulty on another shape of this bucket, which needs --fresh too"
            for trial in self._ledger.latest.values()
        )
        listed = "; ".join(f"{count} x {reason:.300}" for reason, count in reasons.most_common(3))
        subject = f"{self._tunable.name} {describe(self._problem.shape)}"
        return f"every config tried for {subject} failed ({listed}); --fresh tries them again"
