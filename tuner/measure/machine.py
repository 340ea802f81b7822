"""What the measuring process reports of the machine that it runs on."""

from typing import NamedTuple

from tiletune.core.devices import Device
from tiletune.core.records import Run


class Machine(NamedTuple):
    device: Device
    run: Run
    memory: int
    gpus: int
    triton: str
