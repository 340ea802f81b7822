"""Where tiletune keeps a user's files."""

import os
from pathlib import Path


def data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or _home() / ".local" / "share") / "tiletune"


def cache_folder() -> Path:
    if chosen := os.environ.get("TILETUNE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or _home() / ".cache") / "tiletune"


def _home() -> Path:
    try:
        return Path.home()
    except RuntimeError:  # A container's user may have none. Nothing can be made under this path.
        return Path(os.devnull)
