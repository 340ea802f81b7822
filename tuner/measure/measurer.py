"""Checks and times configs. Lives in the measuring process, the only one that opens the GPU."""

import contextlib
import gc
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence

import psutil
import torch

from tiletune.client.device import gpu_count, probe
from tiletune.client.registry import load_and_hash_kernels, load_kernels
from tiletune.compat.compiler import build_driver, hash_triton
from tiletune.compat.dry_runs import Launches, watch_launches
from tiletune.compat.errors import is_refusal, is_too_large
from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.records import Run, Status, Trial
from tiletune.core.tasks import FromWorkload, Inputs
from tiletune.core.values import Config, Shape
from tiletune.tuner.measure import cases, gpu_monitor
from tiletune.tuner.measure.case import Case
from tiletune.tuner.measure.machine import Machine
from tiletune.tuner.measure.recorded_case import RecordedCase
from tiletune.tuner.measure.timing import Uncapturable
from tiletune.tuner.measure.waiting_program import WaitingProgram
from tiletune.tuner.processes.child import explain


class Measurer:
    def __init__(self, modules: Sequence[str], gpu: int) -> None:
        if gpu >= max(gpu_count(), 1):
            raise BadInput(f"there is no GPU {gpu}: this machine has {gpu_count()}; `tiletune doctor` lists them")
        if not gpu_count():
            os.environ["TRITON_INTERPRET"] = "1"
        self._device = torch.device("cuda", gpu) if gpu_count() else torch.device("cpu")
        load_kernels(modules)
        self._card, self._reported_card, self._chores = "interpreter", "", []
        if self._device.type == "cuda":
            for chore in (hash_triton, build_driver):
                self._chores.append(threading.Thread(target=chore, daemon=True))
                self._chores[-1].start()
            self._reported_card = str(torch.cuda.get_device_properties(gpu).uuid)
            self._card = gpu_monitor.card_id(self._reported_card, gpu)
        else:
            torch.set_num_threads(1)
        if modules:  # Installed kernels are seldom edited, so they are hashed only when they are used.
            load_and_hash_kernels(modules)
        self._monitor = gpu_monitor.Monitor(self._card)
        self._case: Case | None = None
        self._program: WaitingProgram | None = None

    def describe(self) -> Machine:
        import triton

        on_gpu = self._device.type == "cuda"
        memory = (
            torch.cuda.get_device_properties(self._device).total_memory if on_gpu else psutil.virtual_memory().total
        )
        toolkit = torch.version.cuda or torch.version.hip or "none"
        run = Run(
            self._card, gpu_monitor.driver_version() or "unknown", str(torch.__version__), toolkit, host=platform.node()
        )
        return Machine(probe(self._device.index), run, memory, gpu_count(), triton.__version__)

    def open_gpu(self) -> None:
        torch.cuda.set_device(self._device)
        torch.zeros(1, device=self._device).item()

    def load(self, inputs: Inputs, method: str) -> None:
        self._case, self._inputs, self._program = None, inputs, None
        if inputs.origin and inputs.origin.card == self._reported_card:
            self._program = WaitingProgram(inputs.origin.pid)
        with self._setting_up(inputs):
            self._release_cached_memory()
            self._case = cases.load_case(inputs, self._device, method)
        for chore in self._chores:
            chore.join()

    def compute_reference(self) -> None:
        with self._setting_up(self._inputs):
            try:
                self.case.set_up()
            except BadInput as error:
                raise BadInput(f"{self._inputs}: {error}") from error

    def launched_shape(self, inputs: FromWorkload) -> Shape:
        with self._setting_up(inputs):
            return cases.launched_shape(inputs, self._device)

    def listed_configs(self) -> tuple[list[Config], list[Config]]:
        assert isinstance(self.case, RecordedCase)
        return self.case.searched, self.case.configs

    def is_idle(self) -> bool:
        assert isinstance(self.case, RecordedCase)
        return self.case.is_idle

    def can_detect_errors(self) -> bool:
        assert isinstance(self.case, RecordedCase)
        return self.case.can_detect_errors

    @property
    def case(self) -> Case:
        assert self._case is not None
        return self._case

    def plan(self, config: Config) -> Launches:
        # A launcher may trip over the results of the kernels that did not run; measuring will tell.
        with watch_launches(dry=True) as seen, contextlib.suppress(Exception):
            self.case.launch(config, *self.case.scratch)
        torch.cuda.synchronize()
        return seen

    def try_launch(self, config: Config) -> Trial:
        return self._attempt(config, lambda: self.case.try_launch(config))

    def check(self, config: Config) -> Trial:
        return self._attempt(config, lambda: self.case.check(config))

    def measure(self, config: Config) -> Trial | None:
        """None if the launcher cannot be captured, which may have left this process unusable."""
        return self._time(config, lambda: self.case.search_samples(config))

    def enter(self, config: Config, each_us: float) -> Trial | None:
        """Checks a finalist and readies it for `sample`."""
        return self._time(config, lambda: self.case.enter(config, each_us))

    def sample(self, config: Config, seconds: float, watches: bool) -> tuple[float, str | None]:
        """If it `watches`, it also looks for a disturbance, which must not leave the GPU idle."""
        disturbed = None

        def watch() -> None:
            nonlocal disturbed
            disturbed = self.disturbance() if watches else None

        time_us = self.case.finals_sample(config, seconds, watch)
        return time_us, disturbed

    def disturbance(self) -> str | None:
        return self._monitor.disturbance(idle_processes=int(self._program is not None and self._program.is_idle()))

    def unload(self) -> float:
        """Frees the inputs, and returns the share of the GPU's memory that is free then."""
        self._case = None
        if self._device.type != "cuda":
            return 1.0
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device)
        return free / total

    def _time(self, config: Config, take_samples: Callable[[], Sequence[float]]) -> Trial | None:
        def checked_and_timed() -> Trial:
            checked = self.case.check(config)
            if checked.status is not Status.OK:
                return checked
            samples = tuple(take_samples())
            return self.case.damage(config) or Trial(
                config, Status.OK, samples, shared_memory=checked.shared_memory, disturbed=self.disturbance()
            )

        try:
            return self._attempt(config, checked_and_timed)
        except Uncapturable:
            return None

    def _attempt(self, config: Config, action: Callable[[], Trial]) -> Trial:
        """Turns Triton's and torch's refusals into trials. Any other error ends this process, as a crash."""
        try:
            return action()
        except torch.OutOfMemoryError as error:
            return Trial(config, Status.TOO_LARGE, reason=explain(error), disturbed=self.disturbance())
        except TiletuneError as error:
            raise RuntimeError(str(error)) from error
        except Exception as error:
            if not is_refusal(error):
                raise
            return Trial(
                config, Status.TOO_LARGE if is_too_large(error) else Status.COMPILE_ERROR, reason=explain(error)
            )

    def _release_cached_memory(self) -> None:
        """Earlier shapes leave blocks and graph pools cached, which torch cannot free once a capture needs room."""
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
            if torch.cuda.memory_reserved(self._device) > memory / 2:
                torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _setting_up(self, inputs: Inputs) -> Iterator[None]:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise BadInput(
                f"{inputs} is too big for the GPU's free memory, which must hold two copies of the "
                "inputs and the reference; tune a smaller shape, or free the GPU"
            ) from error
        except TiletuneError:
            raise
        except Exception as error:
            raise TiletuneError(f"cannot make the inputs and reference of {inputs}: {explain(error)}") from error
