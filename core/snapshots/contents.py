"""What a snapshot holds: winners, the kernel specs needed to look them up, and perhaps the trials behind them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from tiletune.core.devices import Device
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Fault, Problem, Run, Trial, Winner
from tiletune.core.values import Config

SHIPPED_PATH = Path(__file__).parent.with_name("shipped.json")
SHIPPED_TRIALS_PATH = SHIPPED_PATH.with_name("shipped_trials.json.gz")


@dataclass(frozen=True)
class Snapshot:
    kernels: Sequence[KernelSpec] = ()
    winners: Sequence[Winner] = ()
    device: Device | None = None
    """The device that the winners were chosen for, with all that is known of it."""
    faults: Sequence[Fault] = ()
    store: str | None = None
    """Identifies the database, by whatever URL it was reached."""

    @property
    def records(self) -> list[Winner | Fault]:
        return [*self.winners, *self.faults]


class Form(StrEnum):
    """What an export holds."""

    WINNERS = "winners"
    TRIALS = "trials"
    CSV = "csv"


class ArchivedTrial(NamedTuple):
    trial: Trial
    run: str
    finals: str | None
    created_at: datetime
    late: bool


@dataclass(frozen=True)
class FinalsHeader:
    """Finals without their trials."""

    id: str
    default: Config
    incumbent: Config | None


@dataclass(frozen=True)
class ProblemHistory:
    """All that was measured on one problem, oldest first."""

    problem: Problem
    finals: Sequence[FinalsHeader] = ()
    trials: Sequence[ArchivedTrial] = ()
    winning_finals: str | None = None
    """The id of the finals that chose the snapshot's winner for this problem."""


@dataclass(frozen=True)
class Archive:
    """A snapshot with the trials behind its winners. A reader of plain snapshots ignores what it adds."""

    snapshot: Snapshot
    runs: Sequence[Run] = ()
    withdrawn: frozenset[str] = frozenset()
    histories: Iterable[ProblemHistory] = ()
