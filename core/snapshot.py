"""The snapshot format: winners as JSON, with the kernel specs needed to look them up."""

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tiletune.core import codec, limits
from tiletune.core.axes import Axis
from tiletune.core.devices import Device
from tiletune.core.errors import BadInput
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Build, CheckedAgainst, Fault, Problem, Status, Winner
from tiletune.core.values import Config

FORMAT = 1
SHIPPED_PATH = Path(__file__).with_name("shipped.json")
_LINES_PER_PIECE = 1000
_CONTAINERS = frozenset({list, dict})
_ENDING = b',\n"checksum":"%08x"}\n'


@dataclass(frozen=True)
class Snapshot:
    kernels: Sequence[KernelSpec] = ()
    winners: Sequence[Winner] = ()
    device: Device | None = None
    """The device that the winners were chosen for, with all that is known of it."""
    faults: Sequence[Fault] = ()
    store: str | None = None
    """Identifies the database, by whatever URL it was reached."""

    @property
    def records(self) -> list[Winner | Fault]:
        return [*self.winners, *self.faults]


def encode(snapshot: Snapshot) -> bytes:
    """Equal snapshots give equal bytes."""
    return b"".join(pieces(snapshot))


def pieces(snapshot: Snapshot, appendix: Iterable[bytes] = ()) -> Iterator[bytes]:
    checksum = 0
    for piece in _body(snapshot, appendix):
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield _ENDING % checksum


def is_intact(content: bytes) -> bool:
    """Whether these are the very bytes that `encode` wrote."""
    return content.endswith(_ENDING % zlib.crc32(memoryview(content)[: -len(_ENDING % 0)]))


def _body(snapshot: Snapshot, appendix: Iterable[bytes]) -> Iterator[bytes]:
    """Encodes a record at a time: one long call to the JSON encoder would stall every other thread."""
    kernels = sorted(snapshot.kernels, key=lambda spec: spec.name)
    head = {"format": FORMAT, "store": snapshot.store, "device": snapshot.device, "kernels": kernels}
    yield codec.dumps(head).removesuffix(b"}")
    faults = [fault for fault in snapshot.faults if fault.status is not Status.DISPUTED]
    lists: dict[bytes, Sequence[Winner | Fault]] = {b"winners": snapshot.winners, b"faults": faults}
    if disputes := [fault for fault in snapshot.faults if fault.status is Status.DISPUTED]:
        lists[b"disputes"] = disputes
    for name, records in lists.items():
        yield b',"%s":[' % name
        lines = sorted(map(_line, records))
        for start in range(0, len(lines), _LINES_PER_PIECE):
            yield (b",\n" if start else b"\n") + b",\n".join(lines[start : start + _LINES_PER_PIECE])
        yield b"]"
    yield from appendix


def etag(sha256: str) -> str:
    return f'"{sha256[:32]}"'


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


def _line(record: Winner | Fault) -> bytes:
    fields = codec.fields_of(record)
    if fields.get("shipped") is False:
        del fields["shipped"]
    if fields.get("checked_against") == "reference":
        del fields["checked_against"]
    return codec.dumps(codec.fields_of(fields.pop("problem")) | fields)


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
