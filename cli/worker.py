"""`tiletune worker`."""

import contextlib
import functools
import signal
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Annotated

import typer

from tiletune.cli import machine, options
from tiletune.cli.output import print_json
from tiletune.core.errors import BadInput
from tiletune.tuner.processes import start_fork_server
from tiletune.tuner.shapes import suite_shapes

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

    from tiletune.store import Store
    from tiletune.tuner.compile_pool import CompilePool
    from tiletune.tuner.tuner import Tuner
    from tiletune.tuner.worker import Worker

    store, modules = Store(db), modules or []
    store.database.check_writable()
    gpus = machine.choose_backend()
    tunables = machine.load_quietly(modules)
    queued = [(t, shape) for t in tunables.values() for shape in suite_shapes(t, machine.suite_here(suite or "", gpus))]
    if suite and not queued:
        raise BadInput(f"unknown suite {suite!r}; `tiletune kernels` lists the suites")

    with contextlib.closing(CompilePool(modules, trial_seconds)) as pool:
        tuners = [Tuner(store, pool, modules, gpu, trial_seconds) for gpu in range(max(gpus, 1))]
        stop, threads = threading.Event(), ThreadPoolExecutor(len(tuners), "tiletune-worker")
        try:
            for tuner in tuners:
                tuner.start()
            devices = [tuner.machine.device for tuner in tuners]
            for device in dict.fromkeys(devices):
                store.register(device, [tunable.spec for tunable in tunables.values()])
                # A job per shape, so that all GPUs of a model share the work.
                for tunable, shape in queued:
                    store.submit(tunable.name, device.name, [shape], None if gpus else INTERPRETER_BUDGET)
            if as_json:
                print_json({"devices": [device.name for device in devices], "kernels": list(tunables)})
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stop.set())
            running = [
                threads.submit(
                    Worker(tuner, tunables, functools.partial(machine.share_winners, store, device)).run,
                    stop,
                    until_idle,
                )
                for tuner, device in zip(tuners, devices, strict=True)
            ]
            while not stop.is_set():
                ended, busy = wait(running, 0.2, FIRST_EXCEPTION)
                for each in ended:
                    each.result()
                if not busy:
                    break
        finally:
            stop.set()
            for tuner in tuners:
                tuner.close()
            threads.shutdown()
