"""`tiletune worker`."""

import contextlib
import functools
import signal
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.cli import machine, options
from tiletune.cli.output import print_json
from tiletune.client.declaration import Tunable
from tiletune.core.device import INTERPRETER, Device
from tiletune.core.errors import BadInput
from tiletune.tuner.processes import start_fork_server
from tiletune.tuner.shapes import suite_shapes

if TYPE_CHECKING:
    from tiletune.store import Store
    from tiletune.tuner.tuner import Tuner

# The interpreter only shows the loop at work, so a few configs are enough.
INTERPRETER_BUDGET = 4


def worker(
    suite: Annotated[str | None, typer.Option(help="Queue this suite for this machine's devices first.")] = None,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Exit when no job is left to take.")] = False,
    trial_seconds: options.TrialSeconds = options.TRIAL_SECONDS,
    modules: options.Modules = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Take jobs from the database and tune them, on every visible GPU."""
    machine.require_libraries()
    start_fork_server()

    from tiletune.tuner.compile_pool import CompilePool
    from tiletune.tuner.tuner import Tuner

    store, modules = machine.open_for_writing(db), modules or []
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(contextlib.closing(CompilePool(modules, trial_seconds)))

        def tuner_for(gpu: int) -> Tuner:
            return stack.enter_context(contextlib.closing(Tuner(store, pool, modules, gpu, trial_seconds)))

        tuners = [tuner_for(0)]
        gpus = machine.count_gpus(tuners[0])
        tuners += map(tuner_for, range(1, gpus))
        tunables = machine.load_quietly(modules)
        devices = [tuner.machine.device for tuner in tuners]
        for device in dict.fromkeys(devices):
            store.register(device, [tunable.spec for tunable in tunables.values()])
            if suite:
                _queue(store, device, tunables.values(), machine.suite_here(suite, gpus))
        if as_json:
            print_json({"devices": [device.name for device in devices], "kernels": list(tunables)})
        _work(store, tuners, tunables, until_idle)


def _queue(store: "Store", device: Device, tunables: Iterable[Tunable], suite: str) -> None:
    """A job per shape, so that all GPUs of a model share the work."""
    requests = [(tunable.name, shape) for tunable in tunables for shape in suite_shapes(tunable, suite)]
    if not requests:
        raise BadInput(f"unknown suite {suite!r}; `tiletune kernels` lists the suites")
    for kernel, shape in requests:
        store.submit(kernel, device.name, [shape], INTERPRETER_BUDGET if device == INTERPRETER else None)


def _work(store: "Store", tuners: Sequence["Tuner"], tunables: Mapping[str, Tunable], until_idle: bool) -> None:
    """A thread per GPU. On a signal, each hands its job back."""
    from tiletune.tuner.worker import Worker

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    workers = [Worker(tuner, tunables, functools.partial(machine.share_winners, store)) for tuner in tuners]
    with ThreadPoolExecutor(len(workers), "tiletune-worker") as threads:
        try:
            busy = {threads.submit(each.run, stop, until_idle) for each in workers}
            while busy and not stop.is_set():
                ended, busy = wait(busy, 0.2, FIRST_EXCEPTION)
                for each in ended:
                    each.result()
        finally:
            stop.set()
            for tuner in tuners:
                tuner.close()
