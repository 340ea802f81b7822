"""Tunes one shape: a search, then finals."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.finals import pick_winner
from tiletune.core.records import Finals, Problem, Run, Status, Trial, Winner
from tiletune.core.results import Results
from tiletune.core.values import Config, describe
from tiletune.tuner.ledger import Ledger
from tiletune.tuner.recipes import Recipe
from tiletune.tuner.runner import Runner, commonest
from tiletune.tuner.search import DEFAULT_STRATEGY, STRATEGIES, strategy_named
from tiletune.tuner.search.ordered import Backwards
from tiletune.tuner.subjects import Retest, Subject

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

    @property
    def disagreement(self) -> str | None:
        """Without a reference, the default config may as well be the wrong one."""
        wrong, problem = self.statuses.get(Status.WRONG, 0), self.winner.problem
        if not wrong or self.winner.checked_against != "default":
            return None
        return (
            f"the configs of {problem.kernel} {describe(problem.shape)} disagree: {wrong} of "
            f"{wrong + self.statuses.get(Status.OK, 0)} give another result than the default, "
            f"{describe(self.default)}, and are never served. Either side may be wrong: give `reference`; or `atol` "
            "and `rtol` if they only round differently; or `compare` for an output whose layout depends on the config"
        )


class Observer:
    """Follows a sweep. Any method may raise to stop it."""

    def advanced(self, done: int, total: int) -> None: ...

    def waiting_for_card(self) -> None: ...

    def poll(self) -> None: ...


class Sweep:
    def __init__(
        self,
        subject: Subject,
        problem: Problem,
        run: Run,
        results: Results,
        new_runner: Callable[[Recipe], Runner],
        options: Options,
        observer: Observer,
    ) -> None:
        self._subject, self._problem, self._run, self._results = subject, problem, run, results
        self._new_runner, self._options, self._observer = new_runner, options, observer
        self._check = subject.check_of(problem.shape)
        history = results.history(problem)
        self._ledger = Ledger(subject.configs, problem.shape, history, subject.check_of, options.fresh, subject.inputs)
        self._runner = new_runner(subject.recipe)
        self._measured = 0

    def run(self, compilers: int) -> Outcome:
        started = time.monotonic()
        try:
            self._search(compilers)
        finally:
            self._runner.abandon()
        finals = self._standing_finals() or self._hold_finals()
        winner = self._results.add_finals(self._problem, self._run, finals, self._ledger.outdated_checks)
        if winner is None:
            subject = self._subject.recipe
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

    def _standing_finals(self) -> Finals | None:
        finals = None if self._measured else self._ledger.standing_finals()
        winner = pick_winner(finals) if finals and self._subject.inputs else None
        if winner and (index := self._ledger.index(winner.config)) is not None:
            # These launches may not be the ones that it passed.
            self._vet([index], [Retest(self._subject.recipe, lambda config: True), *self._subject.retests()])
        return None if self._measured else finals

    def _hold_finals(self) -> Finals:
        """Whenever a finalist fails, the next best takes its place."""
        ledger, vetted = self._ledger, set[int]()
        rounds = INTERPRETER_ROUNDS if self._runner.method == "interpreter" else FINALS_ROUNDS
        while finalists := ledger.finalists():
            if untried := [index for index in finalists if index not in ledger.latest]:
                self._measure(untried)
            elif unvetted := [index for index in finalists if index not in vetted]:
                self._vet(unvetted, self._subject.retests())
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

    def _vet(self, indices: list[int], retests: Sequence[Retest]) -> None:
        """Checks configs on other random inputs, and on an awkward shape of the bucket that they would serve."""
        for recipe, applies_to in retests:
            runner = self._new_runner(recipe)
            for index in indices:
                if self._ledger.time_us(index) is not None and applies_to(config := self._ledger.configs[index]):
                    runner.submit(config)
            while runner.pending:
                trial = runner.next_trial(timed=False)
                if trial.status is not Status.OK:
                    self._record(dataclasses.replace(trial, reason=f"on {describe(recipe.shape)}: {trial.reason}"))
        self._runner.unload()

    def _complete(self, trial: Trial) -> Trial:
        size, flops = self._subject.traffic()
        reason = self._subject.inputs if trial.status is Status.OK else trial.reason
        return dataclasses.replace(trial, reason=reason, bytes=size, flops=flops, check=self._check)

    def _record(self, trial: Trial) -> Trial:
        trial = dataclasses.replace(self._complete(trial), overrules=self._ledger.overrules(trial))
        self._results.add_trials(self._problem, self._run, [trial])
        self._ledger.note(trial)
        self._measured += 1
        return trial

    def _failures(self) -> str:
        listed = commonest(
            f"{trial.status}: {trial.reason}"
            if trial.status is not Status.OK
            else "ok here, but faulty on another shape of this bucket, which needs --fresh too"
            for trial in self._ledger.latest.values()
        )
        return f"every config tried for {self._subject.recipe} failed ({listed}); --fresh tries them again"
