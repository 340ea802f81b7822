"""A failed check whose meaning depends on what the other configs give."""

import dataclasses
from dataclasses import dataclass
from enum import Enum, auto

from tiletune.core.records import Status, Trial


class Difference(Enum):
    """How a result differs from the witness's, which is the config that stands in for a reference."""

    FAULTY = auto()
    """It leaves out what the witness writes, or writes where the launch's sizes say that it must not."""
    COMPLETES = auto()
    """It also writes the rest of an output, where the witness stops at its last whole tile."""
    ADDS = auto()
    """It also writes elements that the witness leaves, for a reason that does not show."""
    DIFFERS = auto()
    ROUNDS = auto()
    """It misses the reference, but by so little that our default tolerance may be the cause."""


@dataclass(frozen=True)
class Dissent(Trial):
    difference: Difference = Difference.DIFFERS


def settled(trial: Trial, status: Status | None = None) -> Trial:
    """A plain trial, which can be stored."""
    fields = {field.name: getattr(trial, field.name) for field in dataclasses.fields(Trial)}
    return dataclasses.replace(Trial(**fields), status=status or trial.status)
