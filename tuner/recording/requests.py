"""How a recorded program asks the tuner for a launch's winner, through files in their shared folder."""

import contextlib
import fcntl
import json
import time
from collections.abc import Iterator
from pathlib import Path

from tiletune.core.files import replacing
from tiletune.core.values import Config

POLL_SECONDS = 0.05
_LOCK = "answering"


def winner_for(recording: Path) -> Config | None:
    """Waits for as long as the tuner takes."""
    folder, answer = recording.parent, recording.with_suffix(".answer")
    try:
        recording.with_suffix(".request").touch()
        while not answer.exists() and _is_answering(folder):
            time.sleep(POLL_SECONDS)
        winner: Config | None = json.loads(answer.read_bytes())
    except OSError:  # The tuner has ended.
        return None
    return winner


@contextlib.contextmanager
def answering(folder: Path) -> Iterator[None]:
    """Programs wait only while this lock is held, which ends with the tuner even if that is killed."""
    with (folder / _LOCK).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def unanswered(folder: Path) -> list[Path]:
    """The recordings that are asked about."""
    asked = folder.glob("*.request")
    return [path.with_suffix(".launch") for path in asked if not path.with_suffix(".answer").exists()]


def answer(recording: Path, winner: Config | None) -> None:
    with replacing(recording.with_suffix(".answer")) as file:
        file.write(json.dumps(winner).encode())


def _is_answering(folder: Path) -> bool:
    with (folder / _LOCK).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
