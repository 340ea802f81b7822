"""What is known of each config of a problem, and so what is left to measure."""

from collections import Counter
from collections.abc import Callable, Sequence

from tiletune.core.finals import pick_winner
from tiletune.core.records import Finals, Status, Trial
from tiletune.core.results import History
from tiletune.core.values import Config, Shape, canonical

MOST_TRIES = 3
MOST_LEADERS = 6
# The search's timings are rough, so a config this near the runner-up may yet be the best. On an H200 the first one or
# two configs that a process times read up to 16% too low for a 2 µs kernel.
LEADING_WITHIN = 1.25


def is_doubtful(trial: Trial) -> bool:
    """Whether the trial may say more about the machine's state than about the config."""
    return trial.status in (Status.CRASH, Status.TIMEOUT) or trial.disturbed is not None


class Ledger:
    """Speaks of configs by their index in `configs`, whose first is the default. Others' trials are ignored."""

    def __init__(
        self,
        configs: Sequence[Config],
        shape: Shape,
        history: History,
        check_of: Callable[[Shape], str],
        fresh: bool,
        inputs: str | None = None,
    ) -> None:
        self.configs, self._check = configs, check_of(shape)
        self._indices = {canonical(config): index for index, config in enumerate(configs)}
        self.latest: dict[int, Trial] = {}
        self._doubts: Counter[int] = Counter()
        # A fault on another shape of the bucket stands until that shape is tuned again, or its check changes.
        self._condemned = {
            self.index(fault.config)
            for fault in history.faults
            if fault.check == check_of(fault.problem.shape)
            and (fault.problem.shape != shape or (fault.status is Status.WRONG and not fresh))
        }
        self._reopened = {
            self.index(fault.config) for fault in history.faults if fresh and fault.problem.shape == shape
        }
        self.outdated_checks = sorted({f.check for f in history.faults if f.check != check_of(f.problem.shape)})
        self.incumbent = self.index(history.incumbent)
        self._finals = [] if fresh else [f for f in history.finals if inputs in (None, f.trials[0].reason)]
        for trial in () if fresh else history.trials:
            if trial.status is Status.OK and inputs not in (None, trial.reason):
                continue
            if trial.status is not Status.WRONG or trial.check == self._check:
                self.note(trial)

    def index(self, config: Config | None) -> int | None:
        return self._indices.get(canonical(config))

    def overrules(self, trial: Trial) -> bool:
        """Whether it is the first retrial of a known fault."""
        return (index := self.index(trial.config)) in self._reopened and index not in self.latest

    def note(self, trial: Trial) -> None:
        if (index := self.index(trial.config)) is not None:
            self.latest[index] = trial
            self._doubts[index] += is_doubtful(trial)

    def time_us(self, index: int) -> float | None:
        """None for a config that cannot win."""
        return self.latest[index].time_us if index in self.latest and index not in self._condemned else None

    def worth_retrying(self) -> list[int]:
        return [i for i, trial in self.latest.items() if is_doubtful(trial) and self._doubts[i] < MOST_TRIES]

    def leaders(self) -> list[int]:
        timed = sorted((time, index) for index in self.latest if (time := self.time_us(index)) is not None)
        return [index for time, index in timed[:MOST_LEADERS] if time <= LEADING_WITHIN * max(timed[:2])[0]]

    def finalists(self) -> list[int]:
        """The leaders, fastest first, then the default and the incumbent unless they have failed."""
        others = [i for i in (0, self.incumbent) if i is not None and i not in self._condemned]
        sound = [i for i in others if i not in self.latest or self.latest[i].status is Status.OK]
        return list(dict.fromkeys([*self.leaders(), *sound]))

    def standing_finals(self) -> Finals | None:
        """The last finals, if nothing has happened since that calls for new ones."""
        current = [f for f in self._finals if f.default == self.configs[0] and f.trials[0].check == self._check]
        if not current or not (leaders := self.leaders()):
            return None
        finals = current[-1]
        winner = pick_winner(finals)
        index = self.index(winner.config) if winner else None
        if index is None or index in self._condemned or (index in self.latest and self.time_us(index) is None):
            return None
        if finals.trials[0].disturbed and sum(bool(f.trials[0].disturbed) for f in current) < MOST_TRIES:
            return None
        return finals if any(trial.config == self.configs[leaders[0]] for trial in finals.trials) else None
