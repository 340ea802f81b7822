"""Messages to the service, kept on disk until it has them, and delivered in order."""

import contextlib
import fcntl
import itertools
import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

import tenacity

from tiletune.core import codec
from tiletune.core.errors import BadInput, Denied, TiletuneError
from tiletune.core.limits import LARGEST_BODY
from tiletune.core.records import new_id

GATHER_SECONDS = 0.25
BATCH_TRIALS = 100
LONGEST_PAUSE_SECONDS = 5.0

log = logging.getLogger("tiletune.worker")


@dataclass(eq=False)
class _Message:
    route: str
    body: dict[str, Any]
    path: Path
    size: int
    outcome: Future[Any] = field(default_factory=Future)


class Outbox:
    """Each process locks a folder under `root`, and takes over the messages of folders that nobody has locked."""

    def __init__(self, root: Path, deliver: Callable[[str, dict[str, Any]], Any]) -> None:
        self._root, self._deliver, self._numbers = root, deliver, itertools.count()
        self._messages: list[_Message] = []
        self._changed, self._closed = threading.Condition(), threading.Event()
        try:
            self._folder, self._lock = _new_locked_folder(root)
            self.adopt_orphans()
        except OSError as error:
            raise BadInput(f"cannot keep uploads in {root}: {error}; set XDG_DATA_HOME to a writable folder") from error
        threading.Thread(target=self._send_all, name="tiletune-outbox", daemon=True).start()

    def put(self, route: str, body: dict[str, Any]) -> Future[Any]:
        """Once this returns, the message outlives this process. The future gets the answer, or the refusal."""
        content = codec.dumps({"route": route, "body": body})
        with self._changed:
            path = self._next_path()
            try:
                path.with_suffix(".draft").write_bytes(content)
                path.with_suffix(".draft").replace(path)
            except OSError as error:
                log.warning("cannot write %s (%s); it is sent from memory", path, error)
            return self._enqueue(path, content).outcome

    def adopt_orphans(self) -> None:
        for folder in sorted(self._root.glob("worker-*")):
            if folder == self._folder:
                continue
            # Its owner is alive, or another process is adopting it.
            with contextlib.suppress(OSError), (folder / "lock").open("r+") as lock, self._changed:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for path in sorted(folder.glob("*.json")):
                    content, adopted = path.read_bytes(), path.replace(self._next_path())
                    try:
                        self._enqueue(adopted, content)
                    except (ValueError, KeyError, TypeError) as error:
                        self._set_aside(adopted, f"it is damaged: {error!r}")
                _remove(folder)

    def close(self) -> None:
        """What is not delivered yet stays on disk for the next worker."""
        with self._changed:
            if self._messages:
                log.warning("%d uploads wait in %s for the next worker here", len(self._messages), self._folder)
            else:
                _remove(self._folder)
            self._closed.set()
            self._changed.notify_all()
        self._lock.close()

    def _next_path(self) -> Path:
        return self._folder / f"{next(self._numbers):012}.json"

    def _enqueue(self, path: Path, content: bytes) -> _Message:
        document = json.loads(content)
        self._messages.append(message := _Message(str(document["route"]), dict(document["body"]), path, len(content)))
        self._changed.notify_all()
        return message

    def _send_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._messages or self._closed.is_set())
                self._changed.wait_for(self._is_urgent, GATHER_SECONDS)
                if self._closed.is_set():
                    return
                batch = self._next_batch()
            self._send(batch)

    def _is_urgent(self) -> bool:
        return len(self._messages) >= BATCH_TRIALS or any(message.route != "trials" for message in self._messages)

    def _next_batch(self) -> list[_Message]:
        """The first message, and with trials those that follow under the same lease."""
        first = self._messages[0]
        batch, size = [first], first.size
        for other in self._messages[1:] if first.route == "trials" else ():
            if other.body.get("token") == first.body.get("token"):
                size += other.size
                if other.route != "trials" or len(batch) >= BATCH_TRIALS or size > LARGEST_BODY:
                    break
                batch.append(other)
        return batch

    def _send(self, batch: list[_Message]) -> None:
        first = batch[0]
        trials = {"trials": [trial for each in batch for trial in each.body.get("trials", ())]} if batch[1:] else {}
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_exponential(multiplier=0.1, max=LONGEST_PAUSE_SECONDS),
            sleep=cast("Callable[[float], None]", self._closed.wait),
            before_sleep=self._warn_once,
        )
        for attempt in retrying:
            if self._closed.is_set():  # Another process may have adopted the messages by now.
                return
            with attempt:
                self._try_to_send(batch, first.body | trials)

    def _try_to_send(self, batch: list[_Message], body: dict[str, Any]) -> None:
        try:
            answer = self._deliver(batch[0].route, body)
        except BadInput as error:
            if _may_pass(error):
                raise
            self._refuse(batch, error)
        else:
            for message in batch:
                self._drop(message)
                message.outcome.set_result(answer)

    def _warn_once(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            log.warning("%s; results are kept in %s meanwhile", state.outcome.exception(), self._folder)

    def _refuse(self, batch: list[_Message], error: BadInput) -> None:
        """One bad trial must not take the others of its batch along."""
        if len(batch) > 1:
            for message in batch:
                self._send([message])
        else:
            self._set_aside(batch[0].path, f"the service refused it: {error}")
            self._drop(batch[0])
            batch[0].outcome.set_exception(error)

    def _drop(self, message: _Message) -> None:
        with contextlib.suppress(OSError):
            message.path.unlink()
        with self._changed:
            self._messages.remove(message)

    def _set_aside(self, path: Path, reason: str) -> None:
        kept = self._root / "refused" / f"{new_id()}.json"
        with contextlib.suppress(OSError):
            kept.parent.mkdir(exist_ok=True)
            path.replace(kept)
        log.warning("an upload is set aside as %s, as %s", kept, reason)


def _may_pass(error: BaseException) -> bool:
    """An outage ends, and a token may be replaced; any other refusal stands."""
    return isinstance(error, Denied) or (isinstance(error, TiletuneError) and not isinstance(error, BadInput))


def _new_locked_folder(root: Path) -> tuple[Path, IO[str]]:
    """It gets its name only once it is locked, or it would look like an orphan."""
    draft = root / f"new-{new_id()}"
    draft.mkdir(parents=True)
    lock = (draft / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return draft.rename(root / f"worker-{new_id()}"), lock


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for path in [*folder.glob("*.draft"), folder / "lock"]:
            path.unlink()
        folder.rmdir()
