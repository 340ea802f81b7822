"""Decides who is wrong where configs disagree and no reference says.

The default is one witness, not the truth. It is convicted only by positive evidence, as configs that drop the same
tail agree too. Where it stands alone and nothing decides, the disagreement is stored as a dispute.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tiletune.core.errors import TiletuneError, Unfit
from tiletune.core.records import Status, Trial
from tiletune.core.tasks import Inputs, Replayed
from tiletune.core.values import COMPILER_OPTIONS, Config, canonical, describe
from tiletune.tuner.checking.dissent import Difference, Dissent, settled
from tiletune.tuner.sweep.runs import NewRunner

_MOST_RIVAL_WITNESSES = 8
_REMEDY = (
    "Programs keep the default. To decide, give the kernel a `reference`; or `compare`, for an output whose layout "
    "depends on the config; or a larger `rtol`, if the configs only round differently"
)


class Ruling(NamedTuple):
    inputs: Replayed
    """With the witness that stands."""
    failed: list[Trial]
    doubt: str | None = None
    """Why no config may win, if none may."""


def arbitrate(inputs: Inputs, dissents: Sequence[Trial], passing: Sequence[Config], new_runner: NewRunner) -> Ruling:
    """`passing` are other configs that may be heard. They have agreed with the witness, on this launch or another."""
    assert isinstance(inputs, Replayed) and inputs.witness is not None
    everyone = [inputs.witness, *passing, *(each.config for each in dissents)]
    hearing = _with_uses(_Hearing(inputs, new_runner, _distinct(everyone), dissents))
    while True:
        own = hearing.trial(hearing.witness)
        if isinstance(own, Dissent) and own.difference is not Difference.ROUNDS:
            return hearing.undecided(f"{describe(own.config)} gives another result each time ({own.reason})")
        if (successor := _successor(hearing, own)) is None:
            break
        hearing = hearing.with_witness(successor)

    if isinstance(own, Dissent):
        reason = f"every config misses the reference, by so little that rounding may be the cause ({own.reason})"
        return hearing.undecided(reason)
    if own.status is not Status.OK or not (open_ones := hearing.dissents(Difference.ADDS, Difference.DIFFERS)):
        return hearing.ruling()
    if len({_tiling(each.config) for each in hearing.dissents(Difference.ADDS)}) > 1:
        if (rival := _unanimous_rival(hearing)) is not None:
            return rival.ruling()
    elif hearing.has_supporter(against=open_ones) and not _is_alone_in_a_size(hearing):
        return hearing.ruling()
    example = f"with {describe(open_ones[0].config)}, {open_ones[0].reason}"
    return hearing.undecided(f"its configs disagree, and nothing shows which is right ({example})")


class _Hearing:
    """The configs' checks against one witness. Each is run when it is first needed."""

    def __init__(
        self, inputs: Replayed, new_runner: NewRunner, configs: Sequence[Config], known: Iterable[Trial] = ()
    ) -> None:
        self.inputs, self.witness, self.configs = inputs, inputs.witness or {}, configs
        self.new_runner, self._runner = new_runner, new_runner(inputs)
        self._trials = {canonical(each.config): each for each in known}
        self.convicted: dict[str, Trial] = {}
        """Earlier witnesses."""

    def trial(self, config: Config) -> Trial:
        return self.hear([config])[0]

    def hear(self, configs: Sequence[Config]) -> list[Trial]:
        for config in configs:
            if canonical(config) not in self._trials:
                self._runner.submit(config)
        while self._runner.pending:
            trial = self._runner.next_trial(timed=False)
            self._trials[canonical(trial.config)] = trial
        return [self._trials[canonical(config)] for config in configs]

    def dissents(self, *kinds: Difference) -> list[Dissent]:
        return [each for each in self._trials.values() if isinstance(each, Dissent) and each.difference in kinds]

    def with_witness(self, config: Config) -> "_Hearing":
        others = [each for each in self.configs if each != self.witness]
        successor = _Hearing(dataclasses.replace(self.inputs, witness=config), self.new_runner, others)
        trial = self.trial(self.witness) if self.trial(self.witness).status is not Status.OK else None
        successor.convicted = self.convicted | {canonical(self.witness): trial or successor.trial(self.witness)}
        successor.hear(others)
        return successor

    def has_supporter(self, against: Sequence[Trial]) -> bool:
        """A config that only has other warps or stages shares the witness's mistakes with tiles."""
        own = _tiling(self.witness)
        any_will_do = all(_tiling(each.config) == own for each in against)
        others = (each for each in self.configs if each != self.witness and (any_will_do or _tiling(each) != own))
        return any(self.trial(each).status is Status.OK for each in others)

    def ruling(self, status_of_dissents: Status = Status.WRONG, doubt: str | None = None) -> Ruling:
        trials = {
            text: settled(trial, status_of_dissents if isinstance(trial, Dissent) else None)
            for text, trial in self._trials.items()
        } | {text: settled(trial) for text, trial in self.convicted.items()}
        return Ruling(self.inputs, [each for each in trials.values() if each.status is not Status.OK], doubt)

    def undecided(self, reason: str) -> Ruling:
        return self.ruling(Status.DISPUTED, f"{self.inputs} gets no winner, as {reason}. {_REMEDY}")


def _with_uses(hearing: _Hearing) -> _Hearing:
    """A workload is run to its end only if its configs disagree, to see whether it merely reduces the output."""
    if hearing.inputs.sees_uses is not None or not (dissents := hearing.dissents(*Difference)):
        return hearing
    watched = _Hearing(dataclasses.replace(hearing.inputs, sees_uses=True), hearing.new_runner, hearing.configs)
    try:
        watched.hear([each.config for each in dissents])
    except TiletuneError as error:
        if isinstance(error, Unfit):
            raise
        return _Hearing(hearing.inputs, hearing.new_runner, hearing.configs, dissents)
    return watched


def _successor(hearing: _Hearing, own: Trial) -> Config | None:
    """A better witness, if there is positive evidence against this one."""
    if own.status is Status.OK:
        if hearing.dissents(Difference.ADDS):
            hearing.hear(hearing.configs)
        completing = (each.config for each in hearing.dissents(Difference.COMPLETES) if each.config in hearing.configs)
        return next(completing, None)
    trials = hearing.hear([each for each in hearing.configs if each != hearing.witness])
    near = [each for each in trials if isinstance(each, Dissent) and each.difference is Difference.ROUNDS]
    sound = [each for each in trials if each.status is Status.OK or (isinstance(each, Dissent) and each not in near)]
    return next((each.config for each in sound or ([] if isinstance(own, Dissent) else near)), None)


def _is_alone_in_a_size(hearing: _Hearing) -> bool:
    """Whether all that agree with the witness share one of its sizes, while two others of that size agree too.

    Its supporters then differ only in parameters that have no bearing on the disagreement.
    """
    trials = hearing.hear(hearing.configs)
    for name, size in hearing.witness.items():
        if type(size) is not int or name in COMPILER_OPTIONS:
            continue
        if any(each.status is Status.OK and each.config.get(name) != size for each in trials):
            continue
        rivals = {each.config.get(name): each.config for each in hearing.dissents(Difference.DIFFERS)}
        rivals.pop(size, None)
        for config in (others := list(rivals.values())[:_MOST_RIVAL_WITNESSES])[:-1]:
            rival = _Hearing(dataclasses.replace(hearing.inputs, witness=config), hearing.new_runner, others)
            if sum(each.status is Status.OK for each in rival.hear(others)) > 1:
                return True
    return False


def _unanimous_rival(hearing: _Hearing) -> _Hearing | None:
    """The witness is alone in leaving elements unwritten, and the others write them alike."""
    if hearing.has_supporter(against=hearing.dissents(Difference.ADDS)) or hearing.dissents(Difference.DIFFERS):
        return None
    rivals = {_tiling(each.config): each.config for each in hearing.dissents(Difference.ADDS)}
    for config in list(rivals.values())[:_MOST_RIVAL_WITNESSES]:
        rival = hearing.with_witness(config)
        is_unopposed = not rival.dissents(Difference.ADDS, Difference.COMPLETES, Difference.DIFFERS)
        if is_unopposed and rival.has_supporter(against=list(rival.convicted.values())):
            return rival
    return None


def _tiling(config: Config) -> str:
    return canonical({name: value for name, value in config.items() if name not in COMPILER_OPTIONS})


def _distinct(configs: Iterable[Config]) -> list[Config]:
    return list({canonical(each): each for each in configs}.values())
