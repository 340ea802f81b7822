"""The service's background work on the queue."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from tiletune.core.errors import Unavailable
from tiletune.store import Store

INTERVAL_SECONDS = 1.0

log = logging.getLogger("tiletune.service")


class QueueMaintenance:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Before this process started, heartbeats may have had nowhere to go.
        self._missed_heartbeats, self._reported = True, False

    async def run(self) -> None:
        while True:
            with self.noting_failure():
                await asyncio.to_thread(self.extend_leases)
                await asyncio.to_thread(self._store.queue.expire)
                if self._reported:
                    log.info("the database answers again")
                    self._reported = False
            await asyncio.sleep(INTERVAL_SECONDS)

    def extend_leases(self) -> None:
        """Keeps an outage of ours from costing workers their leases."""
        if self._missed_heartbeats:
            self._store.queue.extend_leases(self._store.lease_seconds)
            self._missed_heartbeats = False

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        """A background loop must outlive any error, or the service would serve stale winners for ever."""
        try:
            yield
        except Exception as error:
            self._missed_heartbeats |= isinstance(error, Unavailable)
            if not self._reported:
                log.warning("%s; lookups are answered from memory", error, exc_info=not isinstance(error, Unavailable))
                self._reported = True
