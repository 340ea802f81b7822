"""What `tiletune doctor` checks."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tiletune.client.device import gpu_count, probe
from tiletune.client.winners import http
from tiletune.compat.environment import installed_version, interpreter_fault, missing_library
from tiletune.core.errors import TiletuneError
from tiletune.core.folders import cache_folder


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def check_machine(db: str | None) -> list[Check]:
    versions = [f"tiletune {version_of('tiletune')}"]
    versions += [f"{name} {installed_version(name) or 'absent'}" for name in ("torch", "triton")]
    installed = Check("versions", True, ", ".join([*versions, f"Python {platform.python_version()}"]))
    return [installed, *_tuning(), _database(db), _cache(), *_service()]


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _tuning() -> Iterator[Check]:
    if reason := missing_library():
        yield Check("tuning", False, f"{reason}. The service commands work.")
        return
    from tiletune.tuner.compile.pool import usable_compilers
    from tiletune.tuner.measure.gpu_monitor import driver_version

    driver = driver_version()
    if not gpu_count():
        hint = f"; NVIDIA driver {driver} is present, so check that torch is a CUDA build" if driver else ""
        yield Check("GPU", False, f"none in use{hint}")
        fault = interpreter_fault()
        yield Check("interpreter", fault is None, fault or "runs kernels on the CPU, on tiny shapes")
        return
    for index in range(gpu_count()):
        device = probe(index)
        facts = f"{device.multiprocessors} multiprocessors, {device.shared_memory} bytes of shared memory"
        yield Check(f"GPU {index}", True, f"{device.name}, {device.arch}, {facts}, {device.l2_bytes} bytes of L2")
    yield Check(
        "NVML", bool(driver), f"driver {driver}" if driver else "absent: a throttled or shared GPU goes unnoticed"
    )
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    builds = bool(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()
    yield Check(
        "C compiler", builds, str(compiler) if builds else "Triton needs gcc and Python's headers; install them"
    )
    yield Check("compile pool", True, f"{usable_compilers()} processes")


def _database(db: str | None) -> Check:
    from tiletune.store import Store

    try:
        with contextlib.closing(Store(db, writes=True)) as store:
            return Check("database", True, f"{store.name}, {len(store.view().winners)} winners")
    except TiletuneError as error:
        return Check("database", False, str(error))


def _cache() -> Check:
    folder = cache_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return Check("cache", writable, str(folder) if writable else f"cannot write to {folder}; set TILETUNE_CACHE")


def _service() -> Iterator[Check]:
    if url := os.environ.get("TILETUNE_URL"):
        try:
            http.get(url, "/v1/devices", {"limit": 1}, timeout=5)
            yield Check("service", True, http.shown(url))
        except TiletuneError as error:
            yield Check("service", False, str(error))
