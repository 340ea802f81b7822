"""Compilers on the usable cores. They never open a GPU, so they take none of its memory."""

import contextlib
import math
import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from tiletune.compat.dry_runs import Request
from tiletune.core.records import Status
from tiletune.tuner.compile.compiler import CompileResult
from tiletune.tuner.processes.child import CallFailed, ChildProcess

MEMORY_PER_COMPILER = 2 * 2**30
_MOST_REMEMBERED = 20_000


def usable_memory() -> int:
    memory = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def usable_compilers() -> int:
    """One per core, within a container's CPU and memory limits."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, min(cores, usable_memory() // MEMORY_PER_COMPILER, 64))


class CompilePool:
    def __init__(self, modules: Sequence[str], seconds: float, size: int | None = None) -> None:
        self.size, self._seconds = size or usable_compilers(), seconds
        share = max(MEMORY_PER_COMPILER, usable_memory() // self.size)
        self._compilers = [
            ChildProcess("tiletune.tuner.compile.compiler:Compiler", modules, most_memory=share)
            for _ in range(self.size)
        ]
        self._idle: queue.SimpleQueue[ChildProcess] = queue.SimpleQueue()
        for compiler in self._compilers:
            self._idle.put(compiler)
        self._threads = ThreadPoolExecutor(self.size, "tiletune-compile")
        self._results: dict[Request, Future[CompileResult]] = {}
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        """Starts the compilers in the background."""
        for _ in self._compilers:
            self._threads.submit(self._start_one)

    def submit(self, request: Request) -> Future[CompileResult]:
        """Configs, shapes and GPUs that need the same binary share one compile."""
        with self._lock:
            known = self._results.get(request)
            if known is None or (known.done() and not _is_lasting(known)):
                if len(self._results) >= _MOST_REMEMBERED:
                    self._results.clear()
                known = self._results[request] = self._threads.submit(self._compile, request)
            return known

    def close(self) -> None:
        for compiler in self._compilers:
            compiler.close()
        self._threads.shutdown(cancel_futures=True)
        for compiler in self._compilers:
            compiler.discard()

    def _start_one(self) -> None:
        compiler = self._idle.get()
        try:
            compiler.start()
        finally:
            self._idle.put(compiler)

    def _compile(self, request: Request) -> CompileResult:
        compiler = self._idle.get()
        try:
            result: CompileResult = compiler.call("compile", request, seconds=self._seconds)
            if compiler.memory() > MEMORY_PER_COMPILER:
                compiler.discard()
            return result
        except CallFailed as failure:
            return CompileResult(failure.status, reason=f"while compiling: {failure.reason}")
        finally:
            self._idle.put(compiler)


def _is_lasting(outcome: Future[CompileResult]) -> bool:
    if outcome.cancelled() or outcome.exception():
        return False
    return outcome.result().status not in (Status.CRASH, Status.TIMEOUT)
