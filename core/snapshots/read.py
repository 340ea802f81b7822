"""Reads snapshots, and refuses damaged ones."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from tiletune.core import codec, limits
from tiletune.core.axes import Axis
from tiletune.core.devices import Device
from tiletune.core.errors import BadInput
from tiletune.core.files import read_content
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Build, CheckedAgainst, Fault, Finals, Problem, Run, Status, Trial, Winner
from tiletune.core.snapshots import write
from tiletune.core.snapshots.format1 import (
    FORMAT,
    SHIPPED_PATH,
    SHIPPED_TRIALS_PATH,
    Archive,
    ArchivedTrial,
    FinalsHeader,
    ProblemHistory,
    Snapshot,
)
from tiletune.core.values import Config

_CONTAINERS = frozenset({list, dict})

_TEXT = str | None
_TRIAL_TYPES = {
    **dict.fromkeys(("method", "cache", "reason", "disturbed"), _TEXT),
    **{"config": dict, "shared_memory": int | None, "check": str, "id": str, "overrules": bool},
}


def decode(content: bytes) -> Snapshot:
    """Ignores fields that a later release added; refuses another format version."""
    return from_json(parse(content))


def decode_winner(line: bytes) -> Winner:
    with refusing_nonsense():
        return _winner_from_json(json.loads(line))


def parse(content: bytes, sort_keys: bool = False) -> dict[str, Any]:
    with refusing_nonsense():
        hook = (lambda fields: dict(sorted(fields.items()))) if sort_keys else None
        document = typed(json.loads(content, object_hook=hook), dict)
        version = document["format"]
    if version != FORMAT:
        raise BadInput(
            f"snapshot format {version!r:.40} is unknown to this release, which reads {FORMAT}; upgrade tiletune"
        )
    return dict(document)


def from_json(document: dict[str, Any]) -> Snapshot:
    with refusing_nonsense():
        kernels = [spec_from_json(spec) for spec in typed(document["kernels"], list)]
        for spec in kernels:
            limits.check_spec(spec)
        return Snapshot(
            kernels=kernels,
            winners=[_winner_from_json(winner) for winner in typed(document["winners"], list)],
            device=_device_from_json(document["device"]) if document.get("device") else None,
            faults=[_fault_from_json(fault) for name in ("faults", "disputes") for fault in document.get(name, ())],
            store=typed(document["store"], str) if document.get("store") else None,
        )


def peek(start: bytes) -> Snapshot | None:
    """The store and device of a snapshot that `encode` wrote, from its first few thousand bytes."""
    with contextlib.suppress(BadInput):
        return decode(start.partition(b',"kernels":')[0] + b',"kernels":[],"winners":[]}')
    return None


@functools.cache
def shipped() -> Snapshot:
    """The built-in kernels' specs and winners."""
    return decode(SHIPPED_PATH.read_bytes())


@contextlib.contextmanager
def refusing_nonsense() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else str(error)
        raise BadInput(f"not a tiletune snapshot ({cause:.300})") from error


def spec_from_json(data: dict[str, Any]) -> KernelSpec:
    known = Axis.__dataclass_fields__
    axes = (Axis(**{name: value for name, value in axis.items() if name in known}) for axis in data["axes"])
    return KernelSpec(typed(data["name"], str), tuple(axes), typed(data["summary"], str))


def problem_from_json(data: dict[str, Any]) -> Problem:
    build = _build(data["build"]["triton"], data["build"]["source"])
    return Problem(typed(data["kernel"], str), typed(data["shape"], dict), _device_from_json(data["device"]), build)


def moment_from_json(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None or not 1970 <= moment.year < 9999:
        raise ValueError(f"the time {text} has no zone, or is out of range")
    return moment.astimezone(UTC)


def typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {value!r:.40}")
    return value


def _fault_from_json(data: dict[str, Any]) -> Fault:
    config, check = _config(data["config"]), typed(data["check"], str)
    return Fault(problem_from_json(data), config, Status(data["status"]), check)


def _winner_from_json(data: dict[str, Any]) -> Winner:
    default, disturbed = data["default_time_us"], data.get("disturbed")
    return Winner(
        problem_from_json(data),
        _config(data["config"]),
        _duration(data["time_us"]),
        None if default is None else _duration(default),
        typed(data["shared_memory"], int),
        moment_from_json(data["tuned_at"]),
        None if disturbed is None else typed(disturbed, str),
        bool(data.get("pinned")),
        bool(data.get("shipped")),
        _checked_against(data.get("checked_against", "reference")),
    )


def _checked_against(value: object) -> CheckedAgainst:
    if value not in ("reference", "default"):
        raise ValueError(f'checked_against must be "reference" or "default", not {value!r:.40}')
    # The constants, so that winners share them.
    return "default" if value == "default" else "reference"


def _config(data: object) -> Config:
    config: Config = typed(data, dict)
    if not _CONTAINERS.isdisjoint(map(type, config.values())):
        raise ValueError(f"the config {config!r:.80} holds more than JSON scalars")
    return config


def _duration(value: float) -> float:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError(f"{value!r:.40} is no duration")
    return float(value)


def _device_from_json(data: dict[str, Any]) -> Device:
    fact = data.get
    return _device(data["name"], fact("arch"), fact("multiprocessors"), fact("shared_memory"), fact("l2_bytes"))


# Thousands of winners share a few devices and builds, so each is checked and made once.
@functools.lru_cache(256, typed=True)
def _device(name: object, arch: object, *sizes: object) -> Device:
    return Device(typed(name, str), typed(arch, str | None), *(typed(size, int | None) for size in sizes))


@functools.lru_cache(256, typed=True)
def _build(triton: object, source: object) -> Build:
    return Build(typed(triton, str), typed(source, str))


def decode_archive(content: bytes) -> Archive:
    """Checks every record, so that a damaged file is refused before any of it is stored."""
    is_intact = write.is_intact(content)
    # A store writes shapes and configs with sorted keys.
    document = parse(content, sort_keys=not is_intact)
    winners = from_json(document)
    with refusing_nonsense():
        listed = typed(document.get("runs", []), list)
        runs = {run.id: run for run in map(_run_from_json, listed)}
        withdrawn = frozenset(each["id"] for each in listed if typed(each["withdrawn"], bool))
        dossiers = [_dossier_from_json(each, runs) for each in typed(document.get("problems", []), list)]
        for record in winners.records:
            limits.check_record(record)
    archive = Archive(winners, list(runs.values()), withdrawn, dossiers)
    # Written out again, a file that an editor or git has only reformatted gives its first bytes.
    if (stated := document.get("checksum")) is not None and not is_intact:
        *_, ending = write.archive_pieces(archive)
        if codec.dumps(stated) not in ending:
            raise BadInput('its checksum does not match; if it was edited on purpose, set "checksum" to null')
    return archive


def shipped_archive() -> Archive:
    return decode_archive(read_content(SHIPPED_TRIALS_PATH))


def _run_from_json(data: dict[str, Any]) -> Run:
    limits.check_run(run := Run(**{field.name: typed(data[field.name], str) for field in dataclasses.fields(Run)}))
    return run


def _dossier_from_json(data: dict[str, Any], runs: dict[str, Run]) -> ProblemHistory:
    limits.check_problem(problem := problem_from_json(data))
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
    created_at = moment_from_json(data["created_at"])
    return ArchivedTrial(
        trial, typed(data["run"], str), typed(data["finals"], _TEXT), created_at, typed(data["late"], bool)
    )


def _number(value: object) -> float:
    return float(typed(value, int | float))
