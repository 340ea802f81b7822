"""A request to tune some shapes of one kernel on one device."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from tiletune.core.values import Shape

LEASE_SECONDS = 60
MOST_ATTEMPTS = 3


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Progress:
    shapes_done: int = 0
    trials: int = 0


@dataclass(frozen=True)
class Job:
    id: int
    kernel: str
    device: str
    shapes: list[Shape]
    budget: int | None
    state: JobState
    progress: Progress
    error: str | None
    created_at: datetime


@dataclass(frozen=True)
class Lease:
    """One worker's hold on a job. It lapses unless renewed, so a dead worker's job is taken up again."""

    job: Job
    token: str
