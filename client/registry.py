"""Finds declared kernels: the installed ones by entry point, others by module."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from tiletune.client.declaration import Tunable
from tiletune.client.notices import warn
from tiletune.core.errors import BadInput, unknown_kernel

ENTRY_POINT_GROUP = "tiletune.kernels"

tunables: dict[str, Tunable] = {}


def register(tunable: Tunable) -> Tunable:
    """Makes a kernel known by its name in this process."""
    earlier = tunables.get(tunable.name)
    if earlier is not None and earlier.launch.__module__ != tunable.launch.__module__:
        raise BadInput(f"{earlier.launch.__module__} already declares a kernel named {tunable.name!r}; rename one")
    tunables[tunable.name] = tunable
    return tunable


def load_kernels(modules: Iterable[str] = ()) -> dict[str, Tunable]:
    """Imports every installed kernel, then `modules`: dotted names or paths of Python files."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # One broken package must not stop the tuning of the others.
            warn(f"tiletune cannot load the kernels of {entry_point.value}: {error!r}")
    for module in modules:
        _import_users_module(module)
    return dict(sorted(tunables.items()))


def load_and_hash_kernels(modules: Iterable[str] = ()) -> dict[str, Tunable]:
    """Hashes are read from the source files, so they are taken before anyone can edit those."""
    loaded = load_kernels(modules)
    for tunable in loaded.values():
        _ = tunable.build, tunable.check_source
    return loaded


def find_kernel(name: str, modules: Iterable[str] = ()) -> Tunable:
    if name not in tunables and name not in load_kernels(modules):
        raise unknown_kernel(name, tunables)
    return tunables[name]


def _import_users_module(module: str) -> None:
    path = Path(module).resolve()
    is_file = module.endswith(".py")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        loaded = importlib.import_module(path.stem if is_file else module)
    except Exception as error:
        raise BadInput(f"cannot import kernels from {module!r}: {type(error).__name__}: {error}") from error
    if is_file and Path(loaded.__file__ or "").resolve() != path:
        raise BadInput(f"cannot import kernels from {module!r}: another module is named {path.stem!r}; rename the file")
