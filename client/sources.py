"""Gathers a device's winners from the service, the disk cache and the package."""

import dataclasses
import os
import queue
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tiletune.client import disk_cache, service
from tiletune.core import snapshot
from tiletune.core.device import Device
from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.lookup import Catalog
from tiletune.core.records import Fault, Winner
from tiletune.core.snapshot import Snapshot
from tiletune.core.spec import KernelSpec
from tiletune.core.values import canonical

LONGEST_WAIT_SECONDS = 1.0
# A slow answer is no longer waited for, but still reaches the disk cache for the next process.
_REQUEST_SECONDS = 30.0


class Loaded(NamedTuple):
    specs: Sequence[KernelSpec]
    winners: Sequence[Winner]
    faults: Sequence[Fault]
    device: Device

    def catalog(self, *local_specs: KernelSpec) -> Catalog:
        return Catalog([*self.specs, *local_specs], self.winners, self.faults)


def load(device: Device, url: str | None) -> Loaded:
    if pinned := os.environ.get("TILETUNE_SNAPSHOT"):
        return _merge(device, [[_read_pinned(pinned)]])
    served = _fetch(url, device) if url else None
    cached = disk_cache.read(device, without=url if served else None)
    if served and served.store:
        cached = [each for each in cached if each.store != served.store]
    return _merge(device, [[served] if served else [], cached, [snapshot.shipped()]])


def _read_pinned(path: str) -> Snapshot:
    try:
        return snapshot.decode(Path(path).read_bytes())
    except (OSError, BadInput) as error:
        raise BadInput(f"TILETUNE_SNAPSHOT names {path}, which cannot be read: {error}") from error


def _fetch(url: str, device: Device) -> Snapshot | None:
    outcomes: queue.SimpleQueue[Snapshot | Exception] = queue.SimpleQueue()

    def request() -> None:
        try:
            parameters = {"device": device.name, "arch": device.arch}
            content = service.get(url, "/v1/snapshot", parameters, _REQUEST_SECONDS)
            served = snapshot.decode(content)
        except Exception as error:  # No fault of the service may reach the program.
            outcomes.put(error)
        else:
            disk_cache.write(device, url, content)
            outcomes.put(served)

    # A socket timeout bounds each read but not their sum, nor name resolution; a thread bounds all of it.
    threading.Thread(target=request, name="tiletune-snapshot", daemon=True).start()
    try:
        outcome = outcomes.get(timeout=LONGEST_WAIT_SECONDS)
    except queue.Empty:
        outcome = TiletuneError(f"no answer within {LONGEST_WAIT_SECONDS:g} s")
    if isinstance(outcome, Snapshot):
        return outcome
    warnings.warn(f"tiletune uses cached and default configs, as {url} gave none: {outcome}", stacklevel=2)
    return None


def _merge(device: Device, sources: Sequence[Sequence[Snapshot]]) -> Loaded:
    """An earlier source wins a bucket; within a source, the latest winner does."""
    snapshots = [each for source in sources for each in source]
    specs = {spec.name: spec for each in reversed(snapshots) for spec in each.kernels}
    winners: dict[object, Winner] = {}
    for source in sources:
        for winner in sorted((w for each in source for w in each.winners), key=lambda w: -w.tuned_at.timestamp()):
            winners.setdefault(_slot(winner, specs), winner)
    if device.arch is None:
        known = [each.device for each in snapshots if each.device and each.device.key == device.key]
        device = next((dataclasses.replace(facts, name=device.name) for facts in known if facts.arch), device)
    faults = [fault for each in snapshots for fault in each.faults]
    return Loaded(list(specs.values()), list(winners.values()), faults, device)


def _slot(winner: Winner, specs: dict[str, KernelSpec]) -> object:
    problem = winner.problem
    try:
        spec = specs[problem.kernel]
        bucket = canonical(spec.bucket(spec.shape(problem.shape)))
    except (KeyError, BadInput):
        return id(winner)
    return problem.kernel, problem.device, problem.build, bucket
