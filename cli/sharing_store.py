"""A store for a process that tunes, and may be killed at any moment."""

import dataclasses
from collections.abc import Sequence

from tiletune.client.winners import disk_cache
from tiletune.core import snapshots
from tiletune.core.records import Fault, Problem, Run, Status, Trial
from tiletune.store import Store

_FAULTY = (Status.WRONG, Status.CRASH, Status.DISPUTED)


class SharingStore(Store):
    """A fault reaches the disk cache before the database, so programs never launch what the database has barred."""

    def add_trials(self, problem: Problem, run: Run, new: Sequence[Trial], /, *, token: str | None = None) -> None:
        if faults := [Fault(problem, each.config, each.status, each.check) for each in new if each.status in _FAULTY]:
            with self.current_view() as view:
                known = view.snapshot(problem.device)
            content = snapshots.encode(dataclasses.replace(known, faults=[*known.faults, *faults]))
            disk_cache.write(problem.device, self.database.url, content)
        super().add_trials(problem, run, new, token=token)
