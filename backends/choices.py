"""Completes what a command's user has left out or shortened, from what the backend knows."""

from tiletune.core import snapshots
from tiletune.core.backend import Backend
from tiletune.core.errors import BadInput
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.names import full_name


def spec_of(backend: Backend, kernel: str) -> KernelSpec:
    """Returns the kernel with that name, or with that unique ending. Raises `BadInput` if there is none."""
    specs = {spec.name: spec for spec in backend.specs()}
    return specs[full_name(kernel, specs)]


def only_device(backend: Backend) -> str:
    """Returns the name of the fleet's one device. Raises `BadInput` if it has none, or several."""
    names = sorted({device.name for device in backend.devices()})
    # The shipped results make devices known that nobody here has.
    shipped = {winner.problem.device.name for winner in snapshots.shipped().winners}
    own = {worker.device for worker in backend.workers()} | (set(names) - shipped) or names
    if len(own) != 1:
        raise BadInput(f"name the device with --device; known devices: {', '.join(names) or 'none'}")
    return next(iter(own))
