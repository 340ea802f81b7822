"""Snapshots on disk: a file per device and origin, replaced whole, so that a withdrawn winner disappears."""

import hashlib
import os
import tempfile
import warnings
from pathlib import Path

from tiletune.core import snapshot
from tiletune.core.device import Device
from tiletune.core.errors import BadInput
from tiletune.core.folders import cache_folder


def write(device: Device, origin: str, content: bytes) -> None:
    """`origin` is the URL of the service or database that the snapshot came from."""
    path = _path(device, origin)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(content)
            draft.replace(path)
    except OSError as error:
        warnings.warn(f"tiletune cannot write its cache ({error}); set TILETUNE_CACHE to another folder", stacklevel=2)


def holds(device: Device, origin: str) -> bool:
    return os.access(_path(device, origin), os.F_OK)


def read(device: Device, without: str | None = None) -> list[snapshot.Snapshot]:
    """The snapshots of every origin but `without`. Of several from one database, only the newest."""
    folder = _path(device, "").parent
    dated = []
    for path in sorted(folder.glob("*.json")) if os.access(folder, os.R_OK) else ():
        if without is None or path != _path(device, without):
            try:
                dated.append((path.stat().st_mtime_ns, path, snapshot.decode(path.read_bytes())))
            except (OSError, BadInput) as error:
                warnings.warn(f"tiletune ignores the damaged cache file {path}: {error}", stacklevel=2)
    return list({content.store or path: content for _, path, content in sorted(dated)}.values())


def _path(device: Device, origin: str) -> Path:
    return cache_folder() / "winners" / _digest(device.key) / f"{_digest(origin)}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
