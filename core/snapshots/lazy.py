"""A snapshot whose winners are decoded only as lookups reach them. Decoding thousands would stall a launch."""

import json
from collections.abc import Collection, Mapping, Sequence

from tiletune.core import codec
from tiletune.core.records import Winner
from tiletune.core.snapshots import read, write
from tiletune.core.values import Scalar

_WINNERS, _FAULTS, _RUNS = b',"winners":[', b'],"faults":[', b'],"runs":['
_DEVICE, _CONFIG = b',"device":{', b',"config":{'
_TUNED_AT = b',"tuned_at":"'
_SHIPPED = b',"shipped":true'


class LazySnapshot:
    """Only an intact checksum vouches for the layout, and for lines not yet read. Other content is decoded at once."""

    def __init__(self, content: bytes) -> None:
        self._lines: Sequence[bytes] = ()
        self.is_intact = write.is_intact(content)
        if self.is_intact and (parts := _split(content)):
            self._lines, content = parts
        self.head = read.decode(content)
        """Everything but the winners that are left for later."""
        self._by_kernel: dict[str, list[bytes]] = {}
        self._decoded: dict[bytes, Winner] = {}

    def winners(self, kernel: str, values: Mapping[str, Scalar], untyped: Collection[str] = ()) -> list[Winner]:
        """At least those whose shapes have these values, or lack the axis. `untyped` names the axes of kind `any`."""
        lines = self._lines_of(kernel)
        for name, value in values.items():
            key = codec.dumps(name) + b":"
            if name in untyped and len(pairs := [key + each for each in _spellings(value)]) > 1:
                lines = [line for line in lines if key not in line or any(map(line.__contains__, pairs))]
            # A whole number may stand in a shape as 2 or as 2.0.
            elif not isinstance(value, float):
                pair = key + codec.dumps(value)
                lines = [line for line in lines if pair in line or key not in line]
        return [*(winner for winner in self.head.winners if winner.problem.kernel == kernel), *map(self._decode, lines)]

    def latest(self, kernel: str) -> list[Winner]:
        """At least the last-tuned winner of each device and build, of the shipped ones and of the others."""
        last: dict[object, tuple[bytes, bytes]] = {}
        for line in self._lines_of(kernel):
            ending = line[line.rfind(_TUNED_AT) :]
            group = line[line.find(_DEVICE) : line.rfind(_CONFIG)], _SHIPPED in ending
            if group not in last or ending > last[group][0]:
                last[group] = ending, line
        decoded = (self._decode(line) for _, line in last.values())
        return [*(winner for winner in self.head.winners if winner.problem.kernel == kernel), *decoded]

    def count(self, kernel: str) -> int:
        return len(self._lines_of(kernel)) + sum(winner.problem.kernel == kernel for winner in self.head.winners)

    def holds(self, winner: Winner) -> bool:
        return any(winner is own for own in (*self.head.winners, *list(self._decoded.values())))

    def _lines_of(self, kernel: str) -> list[bytes]:
        if kernel not in self._by_kernel:
            start = b'{"kernel":%s,' % codec.dumps(kernel)
            self._by_kernel[kernel] = [line for line in self._lines if line.startswith(start)]
        return self._by_kernel[kernel]

    def _decode(self, line: bytes) -> Winner:
        return self._decoded.get(line) or self._decoded.setdefault(line, read.decode_winner(line))


def _spellings(value: Scalar) -> set[bytes]:
    """Of all the values that equal this one."""
    if not isinstance(value, int | float):
        return {codec.dumps(value)}
    return {codec.dumps(each) for each in (int(value), float(value), bool(value), -0.0) if each == value}


def _split(content: bytes) -> tuple[list[bytes], bytes] | None:
    """The winners' lines, and the rest without any trials. None if a later release laid them out otherwise."""
    head, _, rest = content.partition(_WINNERS)
    winners, found, tail = rest.partition(_FAULTS)
    lines = winners[1:].split(b",\n") if winners else []
    if not found or winners.count(b'\n{"kernel":') != len(lines):
        return None
    try:
        json.loads(lines[-1] if lines else "0")
    except (ValueError, RecursionError):
        return None
    faults, has_trials, _ = tail.partition(_RUNS)
    return lines, head + _WINNERS + _FAULTS + faults + (b"]}" if has_trials else b"")
