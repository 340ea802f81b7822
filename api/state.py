"""What the routes share."""

import threading
from typing import Annotated

from fastapi import Depends, Request

from tiletune.core.view import View
from tiletune.store import Store


class State:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._view: tuple[int, View] | None = None
        self._loading = threading.Lock()

    def view(self) -> View:
        """Kept in memory, and loaded again only after some process has changed a winner."""
        revision = self.store.revision()
        with self._loading:
            if self._view is None or self._view[0] < revision:
                self._view = revision, self.store.view()
            return self._view[1]


async def _state(request: Request) -> State:
    state: State = request.app.state.tiletune
    return state


Service = Annotated[State, Depends(_state)]
