"""Runs a user's program with the recorder in each of its Python processes, and gathers what they recorded."""

import dataclasses
import os
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tiletune.core.errors import BadInput
from tiletune.core.values import Config, canonical
from tiletune.tuner.recording import entries, requests
from tiletune.tuner.recording.entries import LeftToTriton, LookedUp, Missed, Recorded, Unchecked

EXIT_SECONDS = 10.0

_SITE_HOOK = """\
import importlib.machinery, importlib.util, os, sys

folder = os.path.dirname(__file__)
sys.path[:] = [each for each in sys.path if each != folder]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules["sitecustomize"])
if importlib.util.find_spec("tiletune"):
    from tiletune.tuner.launches import recorder

    recorder.start(folder)
"""


class Findings(NamedTuple):
    recorded: list[Recorded]
    looked_up: list[LookedUp]
    missed: list[Missed]
    unchecked: list[str]
    left_to_triton: list[str]


def run_recorded(
    command: Sequence[str], folder: Path, output: int | None, tune_now: Callable[[Recorded], Config | None]
) -> int | None:
    """Returns the exit code, or None if Ctrl-C ended it. `output` takes the place of its stdout.

    `tune_now` is called while the program waits for a winner.
    """
    (folder / "sitecustomize.py").write_text(_SITE_HOOK)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "TILETUNE_REPORT_MISSES": "0",
        # A compiled graph launches its kernels behind the decorator's back.
        "TORCHDYNAMO_DISABLE": "1",
    }
    try:
        program = subprocess.Popen(command, env=environment, stdout=output)
    except OSError as error:
        raise BadInput(
            f"cannot run {command[0]!r}: {error.strerror}; give a command such as `python app.py`"
        ) from error
    interruptions = []
    # The terminal tells the program too. That is how a server is ended, and tuning follows.
    handler = signal.signal(signal.SIGINT, lambda *_: interruptions.append(True))
    try:
        with requests.answering(folder):
            while (code := program.poll()) is None:
                for path in requests.unanswered(folder):
                    requests.answer(path, None if interruptions else _winner_for(path, tune_now))
                time.sleep(requests.POLL_SECONDS)
        return None if interruptions else code
    finally:
        signal.signal(signal.SIGINT, handler)
        _end(program)


def gather(folder: Path) -> Findings:
    found, buckets = entries.read(folder), defaultdict(list)
    for each in (each for each in found if isinstance(each, Recorded)):
        buckets[each.name, canonical(each.spec.bucket(each.launches[0][0])), each.spec, each.build, each.device].append(
            each
        )
    misses = [each for each in found if isinstance(each, Missed)]
    spoiled = {(each.kernel, each.bucket) for each in misses if each.spoils_bucket}
    groups = {key: group for key, group in buckets.items() if key[:2] not in spoiled}
    covered = {key[:2] for key in groups}
    missed = {(e.kernel, e.bucket or e.reason): e for e in misses if (e.kernel, e.bucket) not in covered}
    unchecked = {each.kernel for each in found if isinstance(each, Unchecked)}
    unchecked |= {key[0] for key, group in groups.items() if len(group) > entries.MOST_LAUNCHES_PER_BUCKET}
    left = {kernel for each in found if isinstance(each, LeftToTriton) for kernel in each.kernels}
    looked_up = [each for each in found if isinstance(each, LookedUp)]
    return Findings(list(map(_merged, groups.values())), looked_up, [*missed.values()], sorted(unchecked), sorted(left))


def _winner_for(recording: Path, tune_now: Callable[[Recorded], Config | None]) -> Config | None:
    for each in gather(recording.parent).recorded:
        if any(path == recording for _, path in each.launches):
            return tune_now(dataclasses.replace(each, is_provisional=True))
    return None


def _merged(group: list[Recorded]) -> Recorded:
    # Of equals the last, as a warm-up comes first.
    largest = max(reversed(group), key=lambda each: (each.elements.bit_length(), len(each.varied), each.elements))
    others = [each for each in group if each is not largest]
    others.sort(key=lambda each: (len(each.varied - largest.varied), len(each.varied)), reverse=True)
    ordered = [largest, *others][: entries.MOST_LAUNCHES_PER_BUCKET]
    return dataclasses.replace(largest, launches=tuple(each.launches[0] for each in ordered))


def _end(program: subprocess.Popen[bytes]) -> None:
    program.terminate()
    try:
        program.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        program.kill()
        program.wait()
