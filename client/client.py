"""Asks for the best config by name. Needs neither torch nor a GPU when the device is named."""

import os

from tiletune.client import sources
from tiletune.client.probe import probe
from tiletune.core.device import Device
from tiletune.core.lookup import Answer, Catalog


class Client:
    """Loads each device's winners once, then answers locally, as `GET /v1/best` would."""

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
        return catalog.candidates(kernel, catalog.spec(kernel).shape(axes), described, triton, source)[0]

    def refresh(self) -> None:
        """Makes the next call load the winners again."""
        self._catalogs = {}
