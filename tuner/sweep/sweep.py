"""Tunes one shape: a search, then finals."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tiletune.core.backend import Results
from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.finals import pick_winner
from tiletune.core.records import Finals, Problem, Run, Status, Trial, Winner
from tiletune.core.values import Config, Shape, describe
from tiletune.tuner.checking.dissent import Dissent, settled
from tiletune.tuner.measure.recipes import Recipe
from tiletune.tuner.measure.runner import Runner, commonest
from tiletune.tuner.search import DEFAULT_STRATEGY, STRATEGIES, strategy_named
from tiletune.tuner.search.ordered import Backwards
from tiletune.tuner.sweep.prepare import Retest, Subject
from tiletune.tuner.sweep.progress import SearchProgress
from tiletune.tuner.sweep.witnesses import arbitrate

# Spaces have lone optima that only a wide search finds. Once a neighbour has found them, its hints pass them on.
FIRST_BUDGET = 128
HINTED_BUDGET = 64
FINALS_ROUNDS = 21
INTERPRETER_ROUNDS = 3
_LONGEST_QUEUE = 256
_LEARNING_QUEUE = (4, 16)


@dataclass(frozen=True)
class SearchOptions:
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
class TaskResult:
    winner: Winner
    default: Config
    statuses: dict[str, int]
    """Of every config tried so far, in this run or before."""
    measured: int
    """Trials that this run added, finals included."""
    seconds: float
    tail_failure: str | None = None
    """How the winner failed on an odd size that was made up."""

    @property
    def disagreement(self) -> str | None:
        """Without a reference, the configs that agree may as well be the wrong ones."""
        wrong, problem = self.statuses.get(Status.WRONG, 0), self.winner.problem
        if self.tail_failure:
            return (
                f"the winner of {problem.kernel} {describe(problem.shape)} is served only for sizes that its tiles "
                f"divide, as it gives another result than the default {self.tail_failure}"
            )
        if not wrong or self.winner.checked_against != "default":
            return None
        subject, total = f"{problem.kernel} {describe(problem.shape)}", wrong + self.statuses.get(Status.OK, 0)
        if self.winner.default_time_us is None:
            return (
                f"the default config of {subject}, {describe(self.default)}, leaves elements unwritten that others "
                f"write, and is no longer launched; {wrong} of {total} configs are wrong"
            )
        return (
            f"the configs of {subject} disagree: {wrong} of {total} give another result than the default, "
            f"{describe(self.default)}, and are never served. If they are right, give `reference`; or `atol` and "
            "`rtol` if they only round differently; or `compare` for an output whose layout depends on the config"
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
        options: SearchOptions,
        observer: Observer,
    ) -> None:
        self._subject, self._problem, self._run, self._results = subject, problem, run, results
        self._new_runner, self._options, self._observer = new_runner, options, observer
        history, facts = results.history(problem), (options.fresh, subject.inputs, subject.other_shapes)
        self._ledger = SearchProgress(subject.configs, problem.shape, history, subject.check_of, *facts)
        self._recipe, self._runner = subject.recipe, new_runner(subject.recipe)
        self._retests: list[Retest] | None = None
        self._dissents: list[Trial] = []
        """They are not stored until it is decided who is wrong."""
        self._measured = 0

    def run(self, compilers: int) -> TaskResult:
        started, ledger = time.monotonic(), self._ledger
        try:
            self._search(compilers)
        finally:
            self._runner.abandon()
        self._settle_dissents()
        self._vet(ledger.with_status(Status.DISPUTED))
        finals = self._standing_finals() or self._hold_finals()
        tails = self._check_tails(finals)
        winner = self._results.add_finals(self._problem, self._run, finals, ledger.outdated_checks)
        if winner is None:
            subject = self._subject.recipe
            raise TiletuneError(f"the finalists of {subject} were found faulty, or withdrawn, meanwhile; tune it again")
        tail = next((trial.reason for trial in tails if trial.config == winner.config), None)
        return TaskResult(winner, finals.default, ledger.statuses(), self._measured, time.monotonic() - started, tail)

    def _search(self, compilers: int) -> None:
        ledger, runner, options = self._ledger, self._runner, self._options
        hints = [i for config in self._results.hints(self._problem) if (i := ledger.index(config)) is not None]
        # The neighbour whose hints cut an earlier search short may be gone by now.
        total = options.configs_to_try(len(ledger.configs), bool(hints or ledger.standing_finals()))
        if options.budget is None:
            total = max(total, len({0, *ledger.latest, *ledger.unconfirmed}))
        first = [0] if 0 not in ledger.latest else []
        first += [index for index in ledger.unconfirmed if index][: max(0, total - len(ledger.latest) - len(first))]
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
            self._measure([index], timed=False)
            self._vet([index])
        return None if self._measured else finals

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
                trials = self._runner.time_finalists(configs, ledger.time_us(finalists[0]) or 1, rounds)
                if trials[0].status is Status.OK:
                    self._measured += len(trials)
                    incumbent = None if ledger.incumbent is None else ledger.configs[ledger.incumbent]
                    return Finals(tuple(self._complete(trial) for trial in trials), ledger.configs[0], incumbent)
                self._record(trials[0])
                self._settle_dissents()
        raise TiletuneError(self._failures())

    def _measure(self, indices: Sequence[int], timed: bool = True) -> None:
        for index in indices:
            self._runner.submit(self._ledger.configs[index])
        while self._runner.pending:
            if (trial := self._runner.next_trial(timed)).status is not Status.OK or timed:
                self._record(trial)
        self._settle_dissents()

    def _settle_dissents(self) -> None:
        dissents, self._dissents = self._dissents, []
        if dissents:
            recipe, cleared = self._arbitrate(self._recipe, dissents, lambda config: True)
            if recipe != self._recipe:
                self._recipe, self._runner = recipe, self._new_runner(recipe)
            for index in cleared:
                self._runner.submit(self._ledger.configs[index])
            while self._runner.pending:
                # A config that passes only now and then is wrong, with no second hearing.
                self._record(settled(self._runner.next_trial()))

    def _vet(self, indices: Sequence[int]) -> None:
        """Checks configs on other inputs that they would serve: an awkward shape, or the program's other launches."""
        ledger = self._ledger
        if indices and self._retests is None:
            self._retests = list(self._subject.retests(self._convicted()))
        for position, (recipe, applies_to) in enumerate(self._retests or ()):
            runner, dissents = self._new_runner(recipe), list[Trial]()
            passed = [ledger.configs[index] for index in indices if ledger.latest[index].status is Status.OK]
            for config in filter(applies_to, passed):
                runner.submit(config)
            while runner.pending:
                if isinstance(trial := runner.next_trial(timed=False), Dissent):
                    dissents.append(trial)
                elif trial.status is not Status.OK:
                    self._record_elsewhere(trial, recipe.shape)
            if dissents and self._retests:
                recipe, _ = self._arbitrate(recipe, dissents, applies_to)
                self._retests[position] = Retest(recipe, applies_to)
        self._lift_faults(indices)

    def _check_tails(self, finals: Finals) -> list[Trial]:
        finalists = [] if self._subject.is_provisional else [trial.config for trial in finals.trials]
        failures = self._subject.check_tails(finalists, self._convicted())
        for shape, trial in failures:
            self._results.add_trials(dataclasses.replace(self._problem, shape=shape), self._run, [trial])
        return [trial for _, trial in failures]

    def _convicted(self) -> list[Config]:
        return [self._ledger.configs[index] for index in self._ledger.with_status(Status.WRONG)]

    def _lift_faults(self, indices: Sequence[int]) -> None:
        """A fault stands until a pass is stored on its own shape, and a stored pass has a time."""
        ledger = self._ledger
        for recipe, applies_to in self._retests or ():
            runner = self._new_runner(recipe)
            for config in (ledger.configs[index] for index in indices if ledger.latest[index].status is Status.OK):
                if applies_to(config) and ledger.is_reopened(config, recipe.shape):
                    runner.submit(config)
                    self._record_elsewhere(settled(runner.next_trial()), recipe.shape)

    def _arbitrate(
        self, recipe: Recipe, dissents: Sequence[Trial], applies_to: Callable[[Config], bool]
    ) -> tuple[Recipe, list[int]]:
        """Returns the recipe with the witness that stands, and the dissenters that have proved right."""
        ledger = self._ledger
        sound = (ledger.configs[i] for status in (Status.OK, Status.DISPUTED) for i in ledger.with_status(status))
        ruling = arbitrate(recipe, dissents, list(filter(applies_to, sound)), self._new_runner)
        for trial in ruling.failed:
            if self._subject.is_provisional or ledger.has_fault(trial, recipe.shape):
                ledger.note(trial)
            elif recipe is self._recipe:
                self._record(trial)
            else:
                self._record_elsewhere(trial, recipe.shape)
        if ruling.doubt:
            raise TiletuneError(ruling.doubt)
        if ruling.recipe != recipe:
            ledger.reopen_disputes(recipe.shape)
        failed = [trial.config for trial in ruling.failed]
        cleared = (ledger.index(each.config) for each in dissents if each.config not in failed)
        return ruling.recipe, [index for index in cleared if index is not None]

    def _record_elsewhere(self, trial: Trial, shape: Shape) -> None:
        """A wrong result is filed under the shape that it was found on, as the config may be right on this one."""
        if trial.status is not Status.OK:
            trial = dataclasses.replace(trial, reason=f"on {describe(shape)}: {trial.reason}")
        self._record(trial, shape if trial.status in (Status.OK, Status.WRONG, Status.DISPUTED) else None)

    def _complete(self, trial: Trial, shape: Shape | None = None) -> Trial:
        size, flops = self._subject.traffic() if shape in (None, self._problem.shape) else (None, None)
        reason = self._subject.inputs if trial.status is Status.OK else trial.reason
        check = self._subject.check_of(shape or self._problem.shape)
        return dataclasses.replace(trial, reason=reason, bytes=size, flops=flops, check=check)

    def _record(self, trial: Trial, shape: Shape | None = None) -> Trial:
        """`shape` is that of a retest. A pass there leaves the config's time on this problem as it is."""
        if isinstance(trial, Dissent):
            self._dissents.append(trial)
        else:
            problem = dataclasses.replace(self._problem, shape=shape or self._problem.shape)
            overrules = self._ledger.overrules(trial, problem.shape)
            trial = dataclasses.replace(self._complete(trial, shape), overrules=overrules)
            self._results.add_trials(problem, self._run, [trial])
            self._measured += 1
        if shape is None or trial.status is not Status.OK:
            self._ledger.note(trial)
        return trial

    def _failures(self) -> str:
        listed = commonest(
            f"{trial.status}: {trial.reason}"
            if trial.status is not Status.OK
            else "ok here, but faulty on another shape of this bucket, which needs --fresh too"
            for trial in self._ledger.latest.values()
        )
        return f"every config tried for {self._subject.recipe} failed ({listed}); --fresh tries them again"
