"""The store as a command opens it, on a machine whose programs read its winners from the disk cache."""

from collections.abc import Sequence

from tiletune.backends.sharing import share_faults, share_winners, update_cache
from tiletune.core.backend import Imported
from tiletune.core.devices import Device
from tiletune.core.lookup.index import Answer
from tiletune.core.overrides import Pin, Withdrawal
from tiletune.core.records import Problem, Run, Trial
from tiletune.core.snapshots import Archive
from tiletune.store import Store


class SharingStore(Store):
    """A `Store` that is a `SharingBackend`."""

    def __init__(self, location: str | None = None, *, writes: bool = False) -> None:
        super().__init__(location, writes=writes)
        self._shared_at: dict[Device, int] = {}

    def share(self, device: Device) -> None:
        """Costs one query while nothing has changed, so an idle worker may call it at every poll."""
        if self._shared_at.get(device) != (revision := self.revision()):
            share_winners(self, device)
            self._shared_at[device] = revision

    def add_trials(self, problem: Problem, run: Run, trials: Sequence[Trial], /, *, lease: str | None = None) -> None:
        share_faults(self, problem, trials)
        super().add_trials(problem, run, trials, lease=lease)

    def pin(self, pin: Pin) -> Answer:
        answer = super().pin(pin)
        update_cache(self)
        return answer

    def set_withdrawn(self, worker: str, withdrawn: bool) -> Withdrawal:
        outcome = super().set_withdrawn(worker, withdrawn)
        update_cache(self)
        return outcome

    def merge(self, content: Archive) -> Imported:
        added = super().merge(content)
        update_cache(self, also={record.problem.device.key for record in content.snapshot.records})
        return added
