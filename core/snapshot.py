"""The snapshot format: winners as JSON, with the kernel specs needed to look them up."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from tiletune.core import wire
from tiletune.core.axes import Axis
from tiletune.core.device import Device
from tiletune.core.errors import BadInput
from tiletune.core.records import Build, Fault, Problem, Status, Winner
from tiletune.core.spec import KernelSpec

FORMAT = 1
_LINES_PER_PIECE = 1000
SHIPPED_PATH = Path(__file__).with_name("shipped.json")

Record = TypeVar("Record", Axis, Build, Device)


@dataclass(frozen=True)
class Snapshot:
    kernels: Sequence[KernelSpec] = ()
    winners: Sequence[Winner] = ()
    device: Device | None = None
    """The device that the winners were chosen for, with all that is known of it."""
    faults: Sequence[Fault] = ()
    store: str | None = None
    """Identifies the database, by whatever URL it was reached."""


def encode(snapshot: Snapshot) -> bytes:
    """Equal snapshots give equal bytes."""
    return b"".join(pieces(snapshot))


def pieces(snapshot: Snapshot) -> Iterator[bytes]:
    """Encodes a record at a time: one long call to the JSON encoder would stall every other thread."""
    kernels = sorted(snapshot.kernels, key=lambda spec: spec.name)
    head = {"format": FORMAT, "store": snapshot.store, "device": snapshot.device, "kernels": kernels}
    yield wire.dumps(head).removesuffix(b"}")
    for name, records in ((b"winners", snapshot.winners), (b"faults", snapshot.faults)):
        yield b',"%s":[' % name
        lines = sorted(map(_line, records))
        for start in range(0, len(lines), _LINES_PER_PIECE):
            yield (b",\n" if start else b"\n") + b",\n".join(lines[start : start + _LINES_PER_PIECE])
        yield b"]"
    yield b"}\n"


def decode(content: bytes) -> Snapshot:
    """Ignores fields that a later release added; refuses another format version."""
    try:
        document = json.loads(content)
        version = document["format"]
        if version == FORMAT:
            return Snapshot(
                kernels=[spec_from_json(spec) for spec in document["kernels"]],
                winners=[_winner_from_json(winner) for winner in document["winners"]],
                device=_known_fields(Device, document["device"]) if document.get("device") else None,
                faults=[_fault_from_json(fault) for fault in document.get("faults", ())],
                store=_typed(document["store"], str) if document.get("store") else None,
            )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"not a tiletune snapshot ({type(error).__name__}: {error})") from error
    raise BadInput(f"snapshot format {version!r} is unknown to this release, which reads {FORMAT}; upgrade tiletune")


def shipped() -> Snapshot:
    """The built-in kernels' specs, for processes that cannot import the kernels."""
    return decode(SHIPPED_PATH.read_bytes())


def spec_from_json(data: dict[str, Any]) -> KernelSpec:
    axes = (
        _known_fields(Axis, {**axis, "choices": tuple(axis["choices"]), "edges": tuple(axis["edges"])})
        for axis in data["axes"]
    )
    return KernelSpec(_typed(data["name"], str), tuple(axes), data["summary"])


def _line(record: Winner | Fault) -> bytes:
    fields = wire.fields_of(record)
    return wire.dumps(wire.fields_of(fields.pop("problem")) | fields)


def _problem_from_json(data: dict[str, Any]) -> Problem:
    build = Build(_typed(data["build"]["triton"], str), _typed(data["build"]["source"], str))
    device = _known_fields(Device, data["device"])
    _typed(device.name, str)
    _typed(device.multiprocessors, int)
    return Problem(_typed(data["kernel"], str), _typed(data["shape"], dict), device, build)


def _fault_from_json(data: dict[str, Any]) -> Fault:
    return Fault(_problem_from_json(data), _typed(data["config"], dict), Status(data["status"]), data["check"])


def _winner_from_json(data: dict[str, Any]) -> Winner:
    return Winner(
        problem=_problem_from_json(data),
        config=_typed(data["config"], dict),
        time_us=float(data["time_us"]),
        default_time_us=None if data["default_time_us"] is None else float(data["default_time_us"]),
        shared_memory=_typed(data["shared_memory"], int),
        tuned_at=datetime.fromisoformat(data["tuned_at"]),
        disturbed=data.get("disturbed"),
        pinned=bool(data.get("pinned")),
    )


def _known_fields(record: type[Record], data: dict[str, Any]) -> Record:
    return record(**{name: value for name, value in data.items() if name in record.__dataclass_fields__})


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {value!r:.40}")
    return value
