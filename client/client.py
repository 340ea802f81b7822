"""Asks for the best config by name. Needs neither torch nor a GPU when the device is named."""

import os

from tiletune.client import misses, sources
from tiletune.client.probe import probe
from tiletune.core.device import Device
from tiletune.core.jobs import Miss
from tiletune.core.lookup import Answer, Catalog, Match
from tiletune.core.records import Build
from tiletune.core.values import canonical


class Client:
    """Loads each device's winners once, then answers locally, as `GET /v1/best` would. It reports its misses."""

    def __init__(self, url: str | None = None) -> None:
        self.url = url or os.environ.get("TILETUNE_URL")
        self._catalogs: dict[Device, tuple[Catalog, Device]] = {}

    def best(
        self,
        kernel: str,
        *,
        device: str | None = None,
        triton: str | None = None,
        source: str | None = None,
        **axes: object,
    ) -> Answer:
        """`device` defaults to this process's GPU. `config` is None where only the kernel's default applies."""
        asked = probe() if device is None else Device(device)
        if (known := self._catalogs.get(asked)) is None:
            loaded = sources.load(asked, self.url)
            known = self._catalogs[asked] = loaded.catalog(), loaded.device
        catalog, described = known
        spec = catalog.spec(kernel)
        answer = next(catalog.candidates(kernel, shape := spec.shape(axes), described, triton, source))
        # Half a build names no worker.
        if answer.match is not Match.EXACT and (triton is None) == (source is None):
            build = None if triton is None or source is None else Build(triton, source)
            misses.report(self.url, canonical(spec.bucket(shape)), Miss(kernel, described.name, shape, build))
        return answer

    def refresh(self) -> None:
        """Makes the next call load the winners again."""
        self._catalogs = {}
        misses.forget()
