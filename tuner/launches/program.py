"""Runs a user's program with the recorder in each of its Python processes, and gathers what they recorded."""

import dataclasses
import os
import signal
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tiletune.core.errors import BadInput
from tiletune.core.values import canonical
from tiletune.tuner.launches import entries
from tiletune.tuner.launches.entries import LeftToTriton, LookedUp, Missed, Recorded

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
    left_to_triton: list[str]


def run_recorded(command: Sequence[str], folder: Path, output: int | None) -> int | None:
    """Returns the exit code, or None if Ctrl-C ended it. `output` takes the place of its stdout."""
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
        code = program.wait()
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
    recorded = [_merged(group) for group in buckets.values()]
    covered = {key[:2] for key in buckets}
    missed = {
        (each.kernel, each.bucket or each.reason): each
        for each in found
        if isinstance(each, Missed) and (each.kernel, each.bucket) not in covered
    }
    left = {kernel for each in found if isinstance(each, LeftToTriton) for kernel in each.kernels}
    return Findings(recorded, [each for each in found if isinstance(each, LookedUp)], [*missed.values()], sorted(left))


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
