"""Runs inside a program under `tune --run`. It imports neither torch nor triton before the program does."""

import atexit
import contextlib
import importlib.util
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from tiletune.client import watching
from tiletune.client.declaration import Tunable
from tiletune.client.decorated import takeover
from tiletune.client.decorated.declaration import Decorated
from tiletune.client.decorated.launch import Launch
from tiletune.client.probe import is_capturing, probe
from tiletune.core.values import Shape, canonical
from tiletune.tuner.launches import entries
from tiletune.tuner.launches.samples import Sample, worth_recording

MOST_BUCKETS_PER_KERNEL = 256


def start(folder: str) -> None:
    watching.observer = recorder = Recorder(Path(folder))
    sys.meta_path.insert(0, _TritonFinder())
    atexit.register(recorder.finish)


class Recorder(watching.Observer):
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.RLock()
        self._samples: dict[Hashable, list[Sample]] = defaultdict(list)
        """The recorded launches of each bucket."""
        self._namesakes: dict[Hashable, object] = {}
        self._buckets: Counter[str] = Counter()
        self._noted: set[str] = set()
        self._has_installed, self._unasked = False, set[Decorated]()

    def installed(self) -> None:
        self._has_installed = True

    def taken_over(self, kernel: Decorated) -> None:
        if not self._has_installed:
            self._unasked.add(kernel)

    def settled(self, tunable: Tunable, shape: Shape) -> None:
        if (tunable, (bucket := canonical(tunable.spec.bucket(shape)))) not in self._samples:
            self._samples[tunable, bucket] = []
            self._note(entries.LookedUp(tunable.name, dict(shape)))

    def launching(self, launch: Launch) -> None:
        if len(launch.survivors) < 2:
            return
        name, shape = launch.kernel.name, launch.shape
        bucket = canonical(launch.kernel.spec.bucket(shape))
        if is_capturing():
            reason = "it was launched only while a graph was being captured; launch it once before"
            return self._note(entries.Missed(name, shape, reason, bucket))
        try:
            with self._lock:
                self._record(launch, bucket)
        except Exception as error:  # The program's other launches can still be tuned.
            self._note(entries.Missed(name, shape, f"it cannot be recorded: {type(error).__name__}: {error}", bucket))

    def finish(self) -> None:
        if "triton" in sys.modules and "torch" in sys.modules:
            self._note(entries.LeftToTriton(tuple(takeover.left_to_triton())))

    def _record(self, launch: Launch, bucket: str) -> None:
        from tiletune.tuner.launches import files, recording

        kernel, device = launch.kernel, probe()
        if not self._is_sole_owner(kernel):
            reason = "another kernel has this name, and other keys or configs; give each a `name`"
            return self._note(entries.Missed(kernel.name, {}, reason))
        if (place := (kernel.spec, kernel.build, device, bucket)) not in self._samples:
            if self._buckets[kernel.name] >= MOST_BUCKETS_PER_KERNEL:
                reason = f"only its first {MOST_BUCKETS_PER_KERNEL} shapes are recorded; list its sizes in `ranged`"
                return self._note(entries.Missed(kernel.name, {}, reason))
            self._buckets[kernel.name] += 1
        samples = self._samples[place]
        if (sample := worth_recording(launch, samples)) is None:
            return
        samples.append(sample)
        kind, elements, varied = sample
        path = self._folder / f"{entries.file_name(place, kind, sorted(varied))}.launch"
        with contextlib.suppress(FileExistsError):  # Another rank has it.
            path.with_suffix(".claim").touch(exist_ok=False)
            files.save(recording.record(launch), path)
            launches, facts = ((launch.shape, path),), (kernel.spec, kernel.build, kernel.check_source, device)
            entries.write(self._folder, entries.Recorded(*facts, launches, elements, varied, kernel in self._unasked))

    def _is_sole_owner(self, kernel: Decorated) -> bool:
        """Results are filed by name and build, so a namesake would take the first one's place."""
        if kernel not in self._namesakes:
            spec = self._namesakes.setdefault(kernel.name, kernel.spec)
            space = self._namesakes.setdefault((kernel.name, kernel.build), kernel.space)
            self._namesakes[kernel] = (spec, space) == (kernel.spec, kernel.space)
        return bool(self._namesakes[kernel])

    def _note(self, entry: entries.Entry) -> None:
        if repr(entry) not in self._noted:
            self._noted.add(repr(entry))
            with contextlib.suppress(OSError):  # A process may outlive the folder.
                entries.write(self._folder, entry)


class _TritonFinder:
    """Takes `triton.autotune` over as soon as there is one."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "triton" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.origin is not None:
            execute = spec.loader.exec_module

            def execute_and_take_over(module: ModuleType) -> None:
                execute(module)
                takeover.take_over()

            spec.loader.exec_module = execute_and_take_over
        return spec  # type: ignore[no-any-return]
