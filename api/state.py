"""What the routes share: the store, and the winners in memory."""

import asyncio
import contextlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from tiletune.api.queue_maintenance import QueueMaintenance
from tiletune.api.snapshots import Snapshots
from tiletune.core.errors import Unavailable
from tiletune.core.lookup.index import Match
from tiletune.core.lookup.view import Changes, View
from tiletune.store import Store

POLL_SECONDS = 0.2
# After this long a request is answered from memory, so that lookups outlast a database outage.
PATIENCE_SECONDS = 0.5
CATCH_UP_SECONDS = 50.0


class State:
    """Only the event loop may use `view`."""

    def __init__(self, store: Store) -> None:
        self.store, self.maintenance, self.snapshots = store, QueueMaintenance(store), Snapshots()
        self.view = store.view()
        self.lookups: Counter[Match] = Counter()
        self.importing = asyncio.Lock()
        """Imports take turns, as each holds its whole file in memory."""
        self._revision_reader = store.revision_reader()
        self._wanted, self._next_refresh = asyncio.Event(), asyncio.Event()
        self._refreshing_since = float("inf")

    async def recent_view(self) -> View:
        """Current on SQLite, where asking is cheap. On PostgreSQL it may lag by one poll."""
        return self.view if self._revision_reader is None else await self.current_view()

    async def current_view(self) -> View:
        if self._revision_reader is not None and self._revision_reader.read() in (self.view.revision, None):
            return self.view
        if time.monotonic() - self._refreshing_since < PATIENCE_SECONDS:
            self._wanted.set()
            await _wait(self._next_refresh, PATIENCE_SECONDS)
        return self.view

    async def complete_view(self) -> View:
        """Has all that is stored by now. It is for requests that make or report a write."""
        revision, deadline = await run_in_threadpool(self.store.revision), time.monotonic() + CATCH_UP_SECONDS
        while self.view.revision < revision:
            if time.monotonic() > deadline:
                raise Unavailable("the service has not yet read the latest changes from its database; try again")
            self._wanted.set()
            await _wait(self._next_refresh, POLL_SECONDS)
            if self.view.revision < revision:  # A database that fails at once must not be asked without a pause.
                await asyncio.sleep(POLL_SECONDS)
        return self.view

    async def follow(self) -> None:
        """Applies what any process changes, for as long as the service runs."""
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "tiletune-follow")
        while True:
            await _wait(self._wanted, POLL_SECONDS)
            self._wanted.clear()
            refreshed, self._next_refresh = self._next_refresh, asyncio.Event()
            self._refreshing_since = time.monotonic()
            with self.maintenance.noting_failure():
                news = await loop.run_in_executor(thread, self._read_news)
                if isinstance(news, View):
                    self.view = news
                elif news is not None:
                    self.view.apply(news)
            self._refreshing_since = float("inf")
            refreshed.set()

    def close(self) -> None:
        if self._revision_reader is not None:
            self._revision_reader.close()

    def _read_news(self) -> View | Changes | None:
        if self.store.revision() == self.view.revision:
            return None
        changes = self.store.changes(self.view.revision)
        return changes if self.view.can_apply(changes) else self.store.view()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def _state(request: Request) -> State:
    state: State = request.app.state.tiletune
    return state


Service = Annotated[State, Depends(_state)]
