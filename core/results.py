"""How the tuner reaches results, wherever they are kept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from tiletune.core.device import Device
from tiletune.core.jobs import Lease, Progress
from tiletune.core.records import Fault, Finals, Problem, Run, Trial, Winner
from tiletune.core.spec import KernelSpec
from tiletune.core.values import Config


@dataclass(frozen=True)
class History:
    """What is already known about a problem, oldest first."""

    trials: Sequence[Trial]
    """From searches, without those of finals."""
    finals: Sequence[Finals]
    faults: Sequence[Fault]
    """On any shape of the problem's bucket."""
    incumbent: Config | None


class Results(Protocol):
    def register(self, device: Device, specs: Sequence[KernelSpec]) -> None: ...

    def history(self, problem: Problem) -> History: ...

    def hints(self, problem: Problem) -> Sequence[Config]:
        """The best configs of neighbouring shapes, other builds and similar devices, most promising first."""

    def add_trials(self, problem: Problem, run: Run, trials: Sequence[Trial], /) -> None:
        """Adding a trial twice stores it once. A fault withdraws that config as its bucket's winner."""

    def add_finals(self, problem: Problem, run: Run, finals: Finals) -> Winner | None:
        """Makes the winner of these finals the bucket's. Finals that are stored already may be given again."""

    def claim(self, device: Device, kernels: Collection[str]) -> Lease | None: ...

    def renew(self, lease: Lease, progress: Progress) -> bool:
        """False if the job was cancelled or went to another worker."""

    def finish(self, lease: Lease, progress: Progress, error: str | None) -> None: ...

    def release(self, lease: Lease) -> None:
        """Hands an unfinished job back to the queue."""
