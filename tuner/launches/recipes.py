"""How the measuring process comes by a recording: from a file, or by running the kernel's workload."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tiletune.client import runtime, watching
from tiletune.client.decorated.declaration import Decorated
from tiletune.client.decorated.launch import Launch
from tiletune.client.decorated.workloads import run_workload
from tiletune.core.errors import BadInput
from tiletune.core.records import Build
from tiletune.core.values import Config, Shape, describe
from tiletune.tuner.recipes import Recipe, unchanged_kernel
from tiletune.tuner.shapes import INTERPRETER_BYTES

if TYPE_CHECKING:
    import torch

    from tiletune.tuner.case import Case


@dataclass(frozen=True)
class FromFile(Recipe):
    path: Path
    default: Config | None = None

    def make(self, device: "torch.device", method: str) -> "Case":
        from tiletune.tuner.launches import files
        from tiletune.tuner.launches.case import RecordedCase

        return RecordedCase(files.load(self.path, device), self.default, method)


@dataclass(frozen=True)
class FromWorkload(Recipe):
    code: tuple[Build, str]
    seed: int
    default: Config | None = None

    def make(self, device: "torch.device", method: str) -> "Case":
        from tiletune.tuner.inputs import input_bytes
        from tiletune.tuner.launches.case import RecordedCase
        from tiletune.tuner.launches.recording import record

        recording = record(self.launch(device))
        if method == "interpreter" and input_bytes(list(recording.arguments.values())) > INTERPRETER_BYTES:
            raise BadInput(f"{self} is too big for Triton's interpreter; tune it on a GPU, or tune a smaller shape")
        return RecordedCase(recording, self.default, method)

    def launch(self, device: "torch.device") -> Launch:
        """The workload's first launch of the kernel that has the axes in `shape`."""
        import torch

        from tiletune.tuner.checking import poisoned_allocations

        kernel, catcher = unchanged_kernel(self.kernel, self.code), _Catcher(self.kernel, self.shape)
        assert isinstance(kernel, Decorated)
        torch.manual_seed(self.seed)
        try:
            with _observed_by(catcher), poisoned_allocations():
                run_workload(kernel, self.shape, device)
        except Exception:
            if catcher.caught is None:
                raise
        if catcher.caught is None:
            others = "; ".join(list(dict.fromkeys(catcher.others))[:3])
            what = f"launched it only for {others}" if others else "did not launch it"
            raise BadInput(
                f"the workload of {self.kernel} was asked for {describe(self.shape)}, but {what}; "
                "ask for a shape that it can launch, or correct the workload"
            )
        return catcher.caught


class _Caught(Exception):
    """Ends the workload before the launch, which leaves its arguments as they were."""


class _Catcher(watching.Observer):
    def __init__(self, kernel: str, axes: Shape) -> None:
        self._kernel, self._axes = kernel, axes
        self.caught: Launch | None = None
        self.others: list[str] = []

    def launching(self, launch: Launch) -> None:
        if self.caught is None and launch.kernel.name == self._kernel:
            if self._axes.items() <= launch.shape.items():
                self.caught = launch
            else:
                self.others.append(describe(launch.shape))
        if self.caught is not None:
            raise _Caught


@contextlib.contextmanager
def _observed_by(observer: watching.Observer) -> Iterator[None]:
    os.environ["TILETUNE_REPORT_MISSES"] = "0"  # Else a job would beget jobs for the workload's other kernels.
    runtime.settled.forget()
    watching.observer = observer
    try:
        yield
    finally:
        watching.observer = None
