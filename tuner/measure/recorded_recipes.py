"""How the measuring process comes by a recording: from a file, or by running the kernel's workload."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiletune.client import hooks, runtime
from tiletune.client.autotuning.kernel import AutotunedKernel
from tiletune.client.autotuning.launch import AllowedConfig, Launch
from tiletune.client.autotuning.workloads import run_workload
from tiletune.core.errors import BadInput
from tiletune.core.records import Build
from tiletune.core.values import Config, Shape, describe
from tiletune.tuner.measure.recipes import Recipe, unchanged_kernel
from tiletune.tuner.shapes import INTERPRETER_BYTES

if TYPE_CHECKING:
    import torch

    from tiletune.tuner.measure.case import Case
    from tiletune.tuner.recording.uses import Uses, UseWatcher


@dataclass(frozen=True, kw_only=True)
class FromRecording(Recipe):
    witness: Config | None = None
    """The config whose result the others are compared with, where the reference gives none."""
    sees_uses: bool | None = None
    """Whether what the program does with the outputs counts. None until that has been considered."""


@dataclass(frozen=True, kw_only=True)
class FromFile(FromRecording):
    path: Path
    has_odd_sizes: bool = False

    def make(self, device: "torch.device", method: str) -> "Case":
        from tiletune.tuner.measure.recorded_case import RecordedCase
        from tiletune.tuner.recording import files

        recording = files.load(self.path, device)
        if self.sees_uses:
            recording = dataclasses.replace(recording, reductions=files.load_uses(self.path))
        return RecordedCase(recording.with_odd_sizes() if self.has_odd_sizes else recording, self.witness, method)


@dataclass(frozen=True, kw_only=True)
class FromWorkload(FromRecording):
    code: tuple[Build, str]
    seed: int

    def make(self, device: "torch.device", method: str) -> "Case":
        from tiletune.tuner.checking.copies import input_bytes
        from tiletune.tuner.measure.recorded_case import RecordedCase
        from tiletune.tuner.recording.recording import record

        recording = record(self.launch(device))
        if method == "interpreter" and input_bytes(list(recording.arguments.values())) > INTERPRETER_BYTES:
            raise BadInput(f"{self} is too big for Triton's interpreter; tune it on a GPU, or tune a smaller shape")
        if self.sees_uses:
            self._run(follower := _Follower(self.kernel, self.shape), device)
            recording = dataclasses.replace(recording, reductions=follower.uses)
        return RecordedCase(recording, self.witness, method)

    def launch(self, device: "torch.device") -> Launch:
        """The workload's first launch of the kernel that has the axes in `shape`."""
        catcher = _Catcher(self.kernel, self.shape)
        try:
            self._run(catcher, device)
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

    def _run(self, observer: hooks.Observer, device: "torch.device") -> None:
        import torch

        from tiletune.tuner.checking.outputs import poisoned_allocations

        kernel = unchanged_kernel(self.kernel, self.code)
        assert isinstance(kernel, AutotunedKernel)
        torch.manual_seed(self.seed)
        kernel.autotuner.cache.clear()
        with _observed_by(observer), poisoned_allocations():
            run_workload(kernel, self.shape, device)


class _Caught(Exception):
    """Ends the workload before the launch, which leaves its arguments as they were."""


class _Catcher(hooks.Observer):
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


class _Follower(hooks.Observer):
    """Lets the workload run to its end, and notes what it does with the tensors of the launch that `_Catcher` takes."""

    def __init__(self, kernel: str, axes: Shape) -> None:
        self._kernel, self._axes = kernel, axes
        self._watcher: UseWatcher | None = None
        self._is_last = False
        self.uses: Uses = {}

    def launching(self, launch: Launch) -> None:
        from tiletune.tuner.recording.uses import UseWatcher

        if launch.kernel.name == self._kernel:
            self._is_last = self._watcher is None and self._axes.items() <= launch.shape.items()
            if self._is_last:
                self._watcher = UseWatcher(launch, lambda uses: setattr(self, "uses", dict(uses)))

    def launched(self, launch: Launch, survivor: AllowedConfig, is_winner: bool) -> None:
        if self._watcher is not None:
            self._watcher.start()

    def config_read(self, kernel: AutotunedKernel, config: Any) -> Any:
        if self._watcher is None or not self._is_last or kernel.name != self._kernel:
            return config
        return self._watcher.config_for_program(config)


@contextlib.contextmanager
def _observed_by(observer: hooks.Observer) -> Iterator[None]:
    os.environ["TILETUNE_REPORT_MISSES"] = "0"  # Else a job would beget jobs for the workload's other kernels.
    runtime.settled.forget()
    hooks.observer = observer
    try:
        yield
    finally:
        hooks.observer = None
