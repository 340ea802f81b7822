"""All that a store knows at one moment, ready for lookups."""

import dataclasses
from collections.abc import Mapping, Sequence

from tiletune.core.device import Device, normal_arch
from tiletune.core.lookup import Answer, Catalog
from tiletune.core.records import Fault, Winner
from tiletune.core.snapshot import Snapshot
from tiletune.core.spec import KernelSpec


class View:
    def __init__(
        self, specs: Sequence[KernelSpec], devices: Sequence[Device], winners: Sequence[Winner], faults: Sequence[Fault]
    ) -> None:
        self.specs, self.devices, self.winners = sorted(specs, key=lambda spec: spec.name), devices, winners
        self._faults, self._catalog = faults, Catalog(specs, winners, faults)

    def describe(self, name: str, arch: str | None = None, shared_memory: int | None = None) -> Device:
        """What the caller says of a device, completed by what is known of that name."""
        asked = Device(name, normal_arch(arch) if arch else None, shared_memory=shared_memory)
        known = [device for device in self.devices if device.is_same_model(asked)]
        if len(known) == 1:
            return known[0]
        return dataclasses.replace(asked, arch=known[0].arch, shared_memory=known[0].shared_memory) if known else asked

    def best(
        self,
        kernel: str,
        axes: Mapping[str, object],
        device: Device,
        triton: str | None = None,
        source: str | None = None,
    ) -> Answer:
        return self._catalog.candidates(kernel, self._catalog.spec(kernel).shape(axes), device, triton, source)[0]

    def snapshot(self, device: Device) -> Snapshot:
        """Every winner that a lookup on this device could get."""
        useful = [
            winner
            for winner in self.winners
            if winner.problem.device.key == device.key or device.is_similar(winner.problem.device)
        ]
        return Snapshot(self.specs, useful, device, [f for f in self._faults if f.problem.device.key == device.key])
