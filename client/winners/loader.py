"""The winners that a process has loaded, once per device."""

import os
import threading

from tiletune.client.notices import warn
from tiletune.client.winners import http, miss_reporter, sources
from tiletune.client.winners.device_winners import DeviceWinners
from tiletune.client.winners.sources import Source
from tiletune.core.devices import Device

LONGEST_WAIT_SECONDS = 1.0


class WinnerLoader:
    """Any thread may use it, and a forked child too."""

    def __init__(self, url: str | None) -> None:
        self.url, self._service_failed = url, False
        self._loaded: dict[Device, DeviceWinners] = {}
        self._offline: dict[Device, DeviceWinners] = {}
        # By process, as a lock that another thread held during a fork stays locked in the child.
        self._locks: dict[int, threading.Lock] = {}

    def load(self, device: Device, may_wait: bool = True) -> DeviceWinners:
        """Unless it `may_wait`, a first load leaves the service out, and does not stand for later ones."""
        if device in self._loaded:
            return self._loaded[device]
        if self.url and not may_wait:
            if device not in self._offline:
                skipped = Source(sources.SERVICE, [], "not asked, as a graph was being captured")
                self._offline.setdefault(device, _with_lower_sources(device, sources.pinned() or skipped))
            return self._offline[device]
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if device not in self._loaded:
                self._loaded[device] = _with_lower_sources(device, sources.pinned() or self._ask_service(device))
            return self._loaded[device]

    def is_final(self, loaded: DeviceWinners) -> bool:
        return loaded in list(self._loaded.values())

    def reloaded(self) -> "WinnerLoader | None":
        """For a background thread. None if nothing has changed, or if the service does not answer."""
        new, old = WinnerLoader(self.url), self._offline | self._loaded
        for device in old:
            first = sources.pinned() or (
                sources.served(self.url, device, sources.REQUEST_SECONDS) if self.url else None
            )
            if first is not None and first.trouble:
                return None
            new._loaded[device] = _with_lower_sources(device, first)
        return None if all(new._loaded[device].snapshots == loaded.snapshots for device, loaded in old.items()) else new

    def _ask_service(self, device: Device) -> Source | None:
        if not self.url:
            return None
        if self._service_failed:
            sources.served(self.url, device, 0)  # For the disk cache.
            return Source(sources.SERVICE, [], "not waited for, as it had failed before")
        source = sources.served(self.url, device, LONGEST_WAIT_SECONDS)
        if source.trouble:
            self._service_failed = True
            miss_reporter.expect_failure(self.url)
            name = http.shown(self.url)
            warn(f"tiletune uses cached and default configs, as {name} gave none: {source.trouble}")
        return source


def _with_lower_sources(device: Device, first: Source | None) -> DeviceWinners:
    if first is not None and first.name == sources.PINNED:
        return DeviceWinners([first])
    ahead = [first] if first else []
    store = next((snapshot.head.store for source in ahead for snapshot in source.snapshots), None)
    return DeviceWinners([*ahead, sources.cached(device, store), sources.shipped()])
