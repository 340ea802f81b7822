"""A GPU model."""

import functools
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """A lookup may know only the name; a probed device has every fact. `arch` implies the vendor."""

    name: str
    arch: str | None = None
    multiprocessors: int | None = None
    shared_memory: int | None = None
    l2_bytes: int | None = None

    @property
    def key(self) -> str:
        return device_key(self.name)

    def is_same_model(self, other: "Device") -> bool:
        """Equal names are not enough: a partition of a card can carry the card's name."""
        facts = (
            (self.arch, other.arch),
            (self.multiprocessors, other.multiprocessors),
            (self.shared_memory, other.shared_memory),
            (self.l2_bytes, other.l2_bytes),
        )
        return self.key == other.key and all(a is None or b is None or a == b for a, b in facts)

    def is_similar(self, other: "Device") -> bool:
        return self.arch == other.arch and self.arch not in (None, INTERPRETER.arch)


INTERPRETER = Device("interpreter", "interpreter", 0, 0, 0)


@functools.lru_cache(256)
def device_key(name: str) -> str:
    """Names match whatever their letter case, spaces or underscores."""
    return "".join(name.replace("_", " ").split()).casefold()


def normal_arch(arch: str) -> str:
    """`sm_90` for any of sm_90, SM90, sm_90a, 90 and 9.0; `gfx942` for gfx942:sramecc+."""
    arch = arch.strip().lower().split(":")[0]
    nvidia = re.fullmatch(r"(?:sm_?)?([0-9]+)\.?([0-9])[af]?", arch)
    return f"sm_{nvidia[1]}{nvidia[2]}" if nvidia else arch
