"""`core.results.Dispatcher` over HTTP."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from tiletune.backends.outbox import Outbox
from tiletune.client.winners import http
from tiletune.core import codec, limits
from tiletune.core.backend import History
from tiletune.core.errors import BadInput, Unavailable
from tiletune.core.folders import data_folder
from tiletune.core.jobs import Lease, Offer
from tiletune.core.records import Finals, Problem, Run, Trial, Winner
from tiletune.core.values import Config

REQUEST_SECONDS = 10.0
LAST_WORDS_SECONDS = 3.0
MOST_OWN_FAILURES = 10


class HttpBackend:
    """Results, and the end of a lease, go through the outbox. Once `stop` is set, delivery is awaited only briefly."""

    def __init__(self, url: str, stop: threading.Event) -> None:
        http.host_of(url)  # A URL with a password is refused before a folder is named after it.
        self._url, self._stop, self._own_failures = url, stop, 0
        name = hashlib.sha256(url.rstrip("/").encode(errors="replace")).hexdigest()[:16]
        self._outbox = Outbox(data_folder() / "outbox" / name, self._deliver)

    def enrol(self, offer: Offer) -> None:
        self._post("enrol", {"offer": offer})

    def leave(self, worker: str) -> None:
        self._await(self._outbox.put("leave", {"worker": worker}))

    def claim(self, worker: str) -> Lease | None:
        self._outbox.adopt_orphans()
        lease: Lease | None = self._ask(Lease | None, "claim", worker=worker)
        return lease

    def renew(self, token: str) -> bool:
        return self._post("renew", {"token": token}) is not False

    def finish(self, token: str, error: str | None) -> None:
        self._await(self._outbox.put("finish", {"token": token, "error": error}))

    def history(self, problem: Problem) -> History:
        history: History = self._ask(History, "history", problem=problem)
        return history

    def hints(self, problem: Problem) -> Sequence[Config]:
        hints: list[Config] = self._ask(list[Config], "hints", problem=problem)
        return hints

    def add_trials(self, problem: Problem, run: Run, trials: Sequence[Trial], /, *, token: str) -> None:
        """Returns once they are on this machine's disk."""
        limits.check_trials(trials)
        for trial in trials:
            self._outbox.put("trials", {"token": token, "problem": problem, "run": run, "trials": [trial]})

    def add_finals(
        self, problem: Problem, run: Run, finals: Finals, outdated: Sequence[str] = (), *, token: str
    ) -> Winner | None:
        limits.check_finals(finals)
        body = {"token": token, "problem": problem, "run": run, "finals": finals, "outdated": outdated}
        winner: Winner | None = self._revive(Winner | None, self._await(self._outbox.put("finals", body)))
        return winner

    def close(self) -> None:
        self._outbox.close()

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return http.call(self._url, "POST", f"/v1/work/{route}", body, REQUEST_SECONDS)

    def _deliver(self, route: str, body: dict[str, Any]) -> Any:
        """An upload that keeps failing while the service answers others is given up, as it blocks all behind it."""
        failures, self._own_failures = self._own_failures, 0
        try:
            return self._post(route, body)
        except Unavailable as error:
            self.renew("")
            if failures >= MOST_OWN_FAILURES:
                raise BadInput(f"{error}, though it answers other requests") from error
            self._own_failures = failures + 1
            raise

    def _ask(self, kind: Any, route: str, **body: Any) -> Any:
        return self._revive(kind, self._post(route, body))

    def _revive(self, kind: Any, answer: Any) -> Any:
        try:
            return codec.revive(kind, answer)
        except (TypeError, ValueError, AttributeError) as error:
            raise http.not_our_service(self._url) from error

    def _await(self, outcome: Future[Any]) -> Any:
        while not self._stop.is_set() and not outcome.done():
            wait([outcome], 0.2)
        if not wait([outcome], LAST_WORDS_SECONDS).done:
            raise Unavailable(f"the service at {http.shown(self._url)} does not answer")
        return outcome.result()
