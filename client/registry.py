"""Finds declared kernels: the installed ones by entry point, others by module."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from tiletune.client.kernel import Kernel
from tiletune.client.notices import warn
from tiletune.client.tunable import Tunable
from tiletune.compat.environment import require_libraries
from tiletune.core.errors import BadInput
from tiletune.core.names import full_name

ENTRY_POINT_GROUP = "tiletune.kernels"

kernels: dict[str, Kernel] = {}


def register(tunable: Tunable) -> Tunable:
    """Makes a kernel known by its name in this process, and returns it.

    Raises:
        BadInput: Another module has declared a kernel of that name.
    """
    _claim_name(tunable)
    return tunable


def register_decorated(kernel: Kernel) -> None:
    _claim_name(kernel)


def load_kernels(modules: Iterable[str] = ()) -> dict[str, Kernel]:
    """Imports every installed kernel, then `modules`: dotted names or paths of Python files."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # One broken package must not stop the tuning of the others.
            warn(f"tiletune cannot load the kernels of {entry_point.value}: {error!r}")
    for module in modules:
        _import_users_module(module)
    return dict(sorted(kernels.items()))


def load_and_hash_kernels(modules: Iterable[str] = ()) -> dict[str, Kernel]:
    """Hashes are read from the source files, so they are taken before anyone can edit those.

    Those of the built-in kernels would take a second, and wait until they are needed.
    """
    loaded = load_kernels(modules)
    for kernel in loaded.values():
        if not kernel.module.startswith("tiletune.kernels."):
            _ = kernel.build, kernel.check_hash
    return loaded


def find_kernel(name: str, modules: Iterable[str] = ()) -> Kernel:
    if name in kernels:
        return kernels[name]
    require_libraries()
    return kernels[full_name(name, load_kernels(modules))]


def _claim_name(kernel: Kernel) -> None:
    earlier = kernels.get(kernel.name)
    if earlier is not None and earlier.module != kernel.module:
        raise BadInput(f"{earlier.module} already declares a kernel named {kernel.name!r}; rename one")
    kernels[kernel.name] = kernel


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
