"""Prepares this process for the commands that run kernels."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from tiletune.cli.output import say
from tiletune.client.kernel import Kernel
from tiletune.client.registry import load_and_hash_kernels
from tiletune.client.winners import disk_cache
from tiletune.compat.environment import interpreter_fault, interpreting, missing_library
from tiletune.core import snapshots
from tiletune.core.devices import Device
from tiletune.core.errors import BadInput
from tiletune.core.jobs import LEASE_SECONDS

if TYPE_CHECKING:
    from tiletune.store import Store
    from tiletune.tuner.tuner import Tuner


def require_libraries() -> None:
    if reason := missing_library():
        raise BadInput(reason)


def open_for_writing(db: str | None, lease_seconds: float = LEASE_SECONDS, shares_faults: bool = False) -> "Store":
    """A process that tunes `shares_faults` with the programs on this machine as it finds them."""
    from tiletune.cli.sharing_store import SharingStore
    from tiletune.store import Store

    store = (SharingStore if shares_faults else Store)(db, lease_seconds)
    atexit.register(store.database.close)  # Folds the write-ahead log into the database's one file.
    store.database.check_writable()
    return store


def count_gpus(tuner: "Tuner") -> int:
    """With none, this turns the interpreter on, which must precede Triton's import."""
    import torch  # noqa: F401  The kernels need it next, and meanwhile the tuner's process finds the GPUs.

    if tuner.machine.gpus:
        return tuner.machine.gpus
    cause = "TRITON_INTERPRET is set" if interpreting() else "No GPU found"
    say(f"{cause}: kernels run in Triton's interpreter. Timings are filed under 'interpreter', not a GPU.")
    if fault := interpreter_fault():
        say(f"warning: {fault}")
    os.environ["TRITON_INTERPRET"] = "1"
    return 0


def load_quietly(modules: Sequence[str]) -> dict[str, Kernel]:
    """Whatever a module prints on import must not end up in the JSON on stdout."""
    with contextlib.redirect_stdout(sys.stderr):
        return load_and_hash_kernels(modules)


def suite_here(suite: str, gpus: int) -> str:
    return "tiny" if suite == "starter" and not gpus else suite


def share_winners(store: "Store", device: Device) -> None:
    """Lets programs on this machine use the winners without a service."""
    with store.current_view() as view:
        disk_cache.write(device, store.database.url, snapshots.encode(view.snapshot(device)))


def update_cache(store: "Store", also: Collection[str] = ()) -> None:
    """For the devices whose winners programs on this machine may be reading from it, and the keys in `also`."""
    with store.current_view() as view:
        cached = [each for each in view.devices if each.key in also or disk_cache.holds(each, store.database.url)]
    for device in cached:
        share_winners(store, device)


def winners_sharer(store: "Store") -> Callable[[Device], None]:
    """`share_winners`, skipped while nothing has changed."""
    shared_at: dict[Device, int] = {}

    def share(device: Device) -> None:
        if shared_at.get(device) != (revision := store.revision()):
            share_winners(store, device)
            shared_at[device] = revision

    return share
