"""A snapshot with the trials behind its winners. A reader of plain snapshots ignores the two fields that it adds."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from tiletune.core import codec, limits, snapshot
from tiletune.core.errors import BadInput
from tiletune.core.files import read_content
from tiletune.core.records import Finals, Problem, Run, Status, Trial
from tiletune.core.snapshot import Snapshot, typed
from tiletune.core.values import Config

SHIPPED_PATH = snapshot.SHIPPED_PATH.with_name("shipped_trials.json.gz")

_TEXT = str | None
_TRIAL_TYPES = {
    **dict.fromkeys(("method", "cache", "reason", "disturbed"), _TEXT),
    **{"config": dict, "shared_memory": int | None, "check": str, "id": str, "overrules": bool},
}


class Form(StrEnum):
    """What an export holds."""

    WINNERS = "winners"
    TRIALS = "trials"
    CSV = "csv"


class ArchivedTrial(NamedTuple):
    trial: Trial
    run: str
    finals: str | None
    created_at: datetime
    late: bool


@dataclass(frozen=True)
class FinalsHeader:
    """Finals without their trials."""

    id: str
    default: Config
    incumbent: Config | None


@dataclass(frozen=True)
class ProblemHistory:
    """All that was measured on one problem, oldest first."""

    problem: Problem
    finals: Sequence[FinalsHeader] = ()
    entries: Sequence[ArchivedTrial] = ()
    crowned_by: str | None = None
    """The finals that chose the snapshot's winner for this problem."""


@dataclass(frozen=True)
class Archive:
    snapshot: Snapshot
    runs: Sequence[Run] = ()
    withdrawn: frozenset[str] = frozenset()
    dossiers: Iterable[ProblemHistory] = ()


def pieces(archive: Archive) -> Iterator[bytes]:
    """A line per record, so that a change to the results is a small change to the file."""
    return snapshot.pieces(archive.snapshot, _appendix(archive) if archive.runs else ())


def decode(content: bytes) -> Archive:
    """Checks every record, so that a damaged file is refused before any of it is stored."""
    is_intact = snapshot.is_intact(content)
    # A store writes shapes and configs with sorted keys.
    document = snapshot.parse(content, sort_keys=not is_intact)
    winners = snapshot.from_json(document)
    with snapshot.refusing_nonsense():
        listed = typed(document.get("runs", []), list)
        runs = {run.id: run for run in map(_run_from_json, listed)}
        withdrawn = frozenset(each["id"] for each in listed if typed(each["withdrawn"], bool))
        dossiers = [_dossier_from_json(each, runs) for each in typed(document.get("problems", []), list)]
        for record in winners.records:
            limits.check_record(record)
    archive = Archive(winners, list(runs.values()), withdrawn, dossiers)
    # Written out again, a file that an editor or git has only reformatted gives its first bytes.
    if (stated := document.get("checksum")) is not None and not is_intact:
        *_, ending = pieces(archive)
        if codec.dumps(stated) not in ending:
            raise BadInput('its checksum does not match; if it was edited on purpose, set "checksum" to null')
    return archive


def shipped() -> Archive:
    return decode(read_content(SHIPPED_PATH))


def _appendix(archive: Archive) -> Iterator[bytes]:
    runs = sorted(archive.runs, key=lambda run: run.id)
    yield b',"runs":[' + _lines(codec.fields_of(run) | {"withdrawn": run.id in archive.withdrawn} for run in runs)
    yield b'],"problems":['
    for number, dossier in enumerate(archive.dossiers):
        head = codec.fields_of(dossier.problem) | {"crowned_by": dossier.crowned_by, "finals": list(dossier.finals)}
        trials = _lines(map(_entry_to_json, dossier.entries))
        yield b'%s\n%s,"trials":[%s]}' % (b"," if number else b"", codec.dumps(head).removesuffix(b"}"), trials)
    yield b"]"


def _lines(records: Iterable[object]) -> bytes:
    return b",".join(b"\n" + codec.dumps(record) for record in records)


def _entry_to_json(entry: ArchivedTrial) -> dict[str, Any]:
    fields = entry._asdict()
    return codec.fields_of(fields.pop("trial")) | fields


def _run_from_json(data: dict[str, Any]) -> Run:
    limits.check_run(run := Run(**{field.name: typed(data[field.name], str) for field in dataclasses.fields(Run)}))
    return run


def _dossier_from_json(data: dict[str, Any], runs: dict[str, Run]) -> ProblemHistory:
    limits.check_problem(problem := snapshot.problem_from_json(data))
    entries = [_entry_from_json(each) for each in typed(data["trials"], list)]
    draws = [FinalsHeader(each["id"], each["default"], each["incumbent"]) for each in typed(data["finals"], list)]
    finalists: dict[str | None, list[Trial]] = {None: [], **{draw.id: [] for draw in draws}}
    for entry in entries:
        if entry.run not in runs or entry.finals not in finalists:
            raise ValueError(f"the trial {entry.trial.id} names a run or finals that the file does not hold")
        finalists[entry.finals].append(entry.trial)
    for draw in draws:
        default, incumbent = typed(draw.default, dict), typed(draw.incumbent, dict | None)
        limits.check_finals(Finals(tuple(finalists[draw.id]), default, incumbent, draw.id))
    if data["crowned_by"] not in finalists:
        raise ValueError("a winner names finals that the file does not hold")
    return ProblemHistory(problem, draws, entries, data["crowned_by"])


def _entry_from_json(data: dict[str, Any]) -> ArchivedTrial:
    trial = Trial(
        status=Status(data["status"]),
        samples_us=tuple(map(_number, typed(data["samples_us"], list))),
        bytes=None if data["bytes"] is None else _number(data["bytes"]),
        flops=None if data["flops"] is None else _number(data["flops"]),
        **{name: typed(data[name], kind) for name, kind in _TRIAL_TYPES.items()},
    )
    limits.check_trials([trial])
    created_at = snapshot.moment_from_json(data["created_at"])
    return ArchivedTrial(
        trial, typed(data["run"], str), typed(data["finals"], _TEXT), created_at, typed(data["late"], bool)
    )


def _number(value: object) -> float:
    return float(typed(value, int | float))
