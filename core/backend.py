"""How the tuner reaches results, wherever they are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tiletune.core.devices import Device
from tiletune.core.jobs import Lease, Offer
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Fault, Finals, Problem, Run, Trial, Winner
from tiletune.core.values import Config


@dataclass(frozen=True)
class History:
    """What is already known about a problem, oldest first."""

    trials: list[Trial]
    """From searches, without those of finals."""
    finals: list[Finals]
    faults: list[Fault]
    """On any shape of the problem's bucket."""
    incumbent: Config | None
    disputes: list[Fault] = field(default_factory=list)
    """On any shape of the bucket, too."""


class Results(Protocol):
    """What a sweep needs."""

    def register(self, device: Device, specs: Sequence[KernelSpec]) -> None: ...

    def history(self, problem: Problem) -> History: ...

    def hints(self, problem: Problem) -> Sequence[Config]:
        """The best configs of neighbouring shapes, other builds and similar devices, most promising first."""

    def add_trials(self, problem: Problem, run: Run, trials: Sequence[Trial], /) -> None:
        """Adding a trial twice stores it once. A fault withdraws that config as its bucket's winner."""

    def add_finals(self, problem: Problem, run: Run, finals: Finals, outdated: Sequence[str] = ()) -> Winner | None:
        """Makes the winner of these finals the bucket's. Finals that are stored already may be given again.

        A fault in the bucket bars its config, unless its check is among the `outdated` ones.
        """


class Dispatcher(Protocol):
    """What a worker needs: the store itself, or the service. Any call may raise `Unavailable`, and may be repeated."""

    def enrol(self, offer: Offer) -> None: ...

    def leave(self, worker: str) -> None:
        """Hands its unfinished shape back to the queue."""

    def claim(self, worker: str) -> Lease | None:
        """A worker holds one lease at most. If it has one, that is the answer."""

    def renew(self, token: str) -> bool:
        """False if the job was cancelled or the shape went to another worker."""

    def finish(self, token: str, error: str | None) -> None: ...

    def history(self, problem: Problem) -> History: ...

    def hints(self, problem: Problem) -> Sequence[Config]: ...

    def add_trials(self, problem: Problem, run: Run, trials: Sequence[Trial], /, *, token: str) -> None: ...

    def add_finals(
        self, problem: Problem, run: Run, finals: Finals, outdated: Sequence[str] = (), *, token: str
    ) -> Winner | None:
        """Under a lost lease the trials are kept, but choose no winner."""
