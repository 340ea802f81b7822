"""Chooses Triton's backend. These run on the host."""

import contextlib
import warnings
from typing import Any

from triton.backends import backends
from triton.compiler.compiler import make_backend
from triton.runtime import driver


def _activate_one_of(names: list[str]) -> bool:
    for name in names:
        if name in backends and (driver_class := backends[name].driver).is_active():
            # Triton raises if it has no driver yet, and not exactly one to choose.
            with contextlib.suppress(RuntimeError):
                if isinstance(driver.active, driver_class):
                    return True
            driver.set_active(driver_class())
            return True
    return False


def set_driver_to_cpu() -> None:
    """Warns, and changes nothing, if Triton has no CPU backend."""
    if not _activate_one_of(["cpu"]):
        warnings.warn("Triton has no active CPU backend, so compiled kernels cannot run on the CPU.", stacklevel=2)


def set_driver_to_gpu() -> None:
    if not _activate_one_of([name for name in backends if name != "cpu"]):
        raise RuntimeError("Triton has no active GPU backend.")


def get_backend_options() -> dict[str, Any]:
    """The default compiler options of the active backend, such as `num_warps` and `num_stages`."""
    return dict(vars(make_backend(driver.active.get_current_target()).parse_options({})))
