"""Writes a backend's winners and faults to the disk cache, where the programs on this machine read them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Protocol

from tiletune.client.winners import disk_cache
from tiletune.core import snapshots
from tiletune.core.backend import Backend
from tiletune.core.devices import Device
from tiletune.core.records import Fault, Problem, Status, Trial

_FAULTY = (Status.WRONG, Status.CRASH, Status.DISPUTED)


class SharingBackend(Backend, Protocol):
    """A backend whose faults, pins, withdrawals and imports also reach the disk cache."""

    def share(self, device: Device) -> None:
        """Writes the device's winners to the disk cache."""


def share_winners(backend: Backend, device: Device) -> None:
    """Lets programs on this machine use the device's winners without asking a service."""
    disk_cache.write(device, backend.url, snapshots.encode(backend.snapshot(device)))


def share_faults(backend: Backend, problem: Problem, trials: Sequence[Trial]) -> None:
    """Precedes storing the trials, so that a tuner that is killed never leaves a barred config in the cache."""
    if faults := [Fault(problem, each.config, each.status, each.check) for each in trials if each.status in _FAULTY]:
        known = backend.snapshot(problem.device)
        content = snapshots.encode(dataclasses.replace(known, faults=[*known.faults, *faults]))
        disk_cache.write(problem.device, backend.url, content)


def update_cache(backend: Backend, also: Collection[str] = ()) -> None:
    """Shares the winners of each device that the cache holds from this backend, or whose key is in `also`."""
    for device in backend.devices():
        if device.key in also or disk_cache.holds(device, backend.url):
            share_winners(backend, device)
