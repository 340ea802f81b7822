"""`tiletune worker`."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.cli import machine, options
from tiletune.cli.desk import DatabaseDesk, Desk, ServiceDesk
from tiletune.cli.output import print_json
from tiletune.client.kernel import Kernel
from tiletune.core.backend import Dispatcher
from tiletune.core.devices import INTERPRETER, Device
from tiletune.core.errors import BadInput
from tiletune.core.jobs import INTERPRETER_BUDGET, JobRequest
from tiletune.core.records import Problem
from tiletune.tuner.processes.child import start_fork_server
from tiletune.tuner.shapes import suite_shapes

if TYPE_CHECKING:
    from tiletune.tuner.worker import Worker

EXIT_SECONDS = 5.0


def worker(
    url: options.Url = None,
    suite: Annotated[str | None, typer.Option(help="Queue this suite for this machine's devices first.")] = None,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Exit when no job is left to take.")] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Work on the GPUs of this Ray cluster.")] = None,
    max_gpus: Annotated[int | None, typer.Option(min=1, help="Use at most this many GPUs.")] = None,
    compilers: Annotated[int | None, typer.Option(min=1, help="Compiling processes. Default: one per core.")] = None,
    trial_seconds: options.TrialSeconds = options.TRIAL_SECONDS,
    modules: options.Modules = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Take jobs from a service or a database and tune them, on every visible GPU."""
    url, modules = options.service_url(url, db or (None if url else os.environ.get("TILETUNE_DB"))), modules or []
    if ray is not None:
        if url is None or suite or until_idle:
            raise BadInput("--ray needs the service's URL in --url, and takes neither --suite nor --until-idle")
        from tiletune.cli.cluster import keep_workers

        arguments = [f"--trial-seconds={trial_seconds}", *(f"--kernels={each}" for each in modules)]
        return keep_workers(ray, url, arguments, compilers, max_gpus, as_json)

    machine.require_libraries()
    start_fork_server()

    from tiletune.tuner.compile.pool import CompilePool
    from tiletune.tuner.search.learned import load_model
    from tiletune.tuner.tuner import Tuner
    from tiletune.tuner.worker import Worker

    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        dispatcher, desk, share = _connect(url, db, stop, stack)
        pool = stack.enter_context(contextlib.closing(CompilePool(modules, trial_seconds, compilers)))

        def worker_for(gpu: int) -> Worker:
            made = Worker(
                dispatcher, lambda results: Tuner(results, pool, modules, gpu, trial_seconds), stop, trial_seconds
            )
            stack.callback(made.tuner.close)
            stack.callback(made.leave)
            stack.callback(stop.set)
            return made

        workers = [worker_for(0)]
        gpus = machine.count_gpus(workers[0].tuner)
        workers += map(worker_for, range(1, min(gpus, max_gpus or gpus)))
        tunables = {name: each for name, each in machine.load_quietly(modules).items() if each.has_inputs}
        if gpus:  # The interpreter's searches are mostly too short to need the model.
            load_model()  # Now, and not during the first job.
        devices = [each.tuner.machine.device for each in workers]
        for each in workers:
            each.enrol(tunables, waits=not until_idle)
        for device in dict.fromkeys(devices) if suite else ():
            _queue(desk, dispatcher, device, tunables.values(), machine.suite_here(suite or "", gpus))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        if as_json:
            print_json({"devices": [device.name for device in devices], "kernels": list(tunables)})
        return _work(workers, stop, until_idle, share)


def _connect(
    url: str | None, db: str | None, stop: threading.Event, stack: contextlib.ExitStack
) -> tuple[Dispatcher, Desk, Callable[[Device], None]]:
    if url is None:
        store = machine.open_for_writing(db, shares_faults=True)
        return store, DatabaseDesk(store), machine.winners_sharer(store)
    from tiletune.backends.http import HttpBackend

    return stack.enter_context(contextlib.closing(HttpBackend(url, stop))), ServiceDesk(url), lambda device: None


def _queue(desk: Desk, dispatcher: Dispatcher, device: Device, tunables: Iterable[Kernel], suite: str) -> None:
    """A job per shape, so that suites which overlap share jobs."""
    requests = [(tunable, shape) for tunable in tunables for shape in suite_shapes(tunable, suite)]
    if not requests:
        raise BadInput(f"unknown suite {suite!r}; `tiletune kernels` lists the suites")
    budget = INTERPRETER_BUDGET if device == INTERPRETER else None
    for tunable, shape in requests:
        known = dispatcher.history(Problem(tunable.name, shape, device, tunable.build))
        # Another job would measure nothing, and put the winner of these finals in the place of a newer one.
        if not known.finals or known.incumbent is None:
            desk.submit(JobRequest(tunable.name, device.name, [shape], budget))


def _work(
    workers: Sequence["Worker"], stop: threading.Event, until_idle: bool, share: Callable[[Device], None]
) -> None:
    """A thread per GPU. On a signal, each hands its shape back."""

    def run(each: "Worker", outcome: Future[None]) -> None:
        try:
            each.run(until_idle, share)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    busy = {Future[None]() for _ in workers}
    for arguments in zip(workers, busy, strict=True):
        # A daemon, so that a declaration that hangs cannot keep the process from ending.
        threading.Thread(target=run, args=arguments, name="tiletune-worker", daemon=True).start()
    try:
        while busy and not stop.is_set():
            ended, busy = wait(busy, 0.2, FIRST_EXCEPTION)
            for outcome in ended:
                outcome.result()
    finally:
        stop.set()
        for each in workers:
            each.tuner.close()
        wait(busy, EXIT_SECONDS)
