"""`tiletune workers`, `tiletune pin` and `tiletune withdraw`."""

from typing import Annotated

import typer

from tiletune.backends.choices import only_device
from tiletune.cli import options
from tiletune.cli.output import print_json, print_table
from tiletune.core.errors import BadInput, some_of
from tiletune.core.jobs import WorkerStatus
from tiletune.core.overrides import Pin
from tiletune.core.records import Winner
from tiletune.core.values import describe

Undo = Annotated[bool, typer.Option("--undo", help="Take it back.")]


def workers(url: options.Url = None, db: options.Database = None, as_json: options.Json = False) -> None:
    """List the workers that are present."""
    with options.backend_for(url, db) as backend:
        found = backend.workers()
    if as_json:
        print_json({"items": found})
    elif found:
        print_table(("run", "host", "doing", "device", "card", "kernels"), map(_worker_row, found), notes=3)
    else:
        print("No worker is present. `tiletune worker` starts one.")


def pin(
    kernel: Annotated[str | None, typer.Argument(metavar="[KERNEL]", help="Without it, lists the pins.")] = None,
    axes: Annotated[list[str] | None, typer.Argument(metavar="[AXIS=V]...")] = None,
    config: Annotated[str | None, typer.Option(help="JSON, or NAME=VALUE pairs as `best` prints them.")] = None,
    undo: Undo = False,
    device: options.FleetDevice = None,
    triton: options.TritonVersion = None,
    source: options.SourceHash = None,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Serve a checked config for a shape's bucket, whatever later tuning finds."""
    if (config is not None) + undo != (kernel is not None):
        raise BadInput("give a kernel and its axes with either --config or --undo, or nothing to list the pins")
    with options.backend_for(url, db) as backend:
        if kernel is None:
            return _print_pins(backend.pins(), as_json)
        chosen, shape = None if config is None else options.read_config(config), options.assignments(axes)
        answer = backend.pin(Pin(kernel, device or only_device(backend), shape, chosen, triton, source))
    if as_json:
        return print_json(answer)
    return print(f"Now served ({answer.match}): {describe(answer.config or {}) or 'the default config'}")


def withdraw(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="A run's id, a card or a host.")],
    undo: Undo = False,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Stop trusting what a worker has measured so far. Winners follow; its trials stay stored."""
    with options.backend_for(url, db) as backend:
        outcome = backend.set_withdrawn(worker, not undo)
    if as_json:
        print_json(outcome)
    else:
        verb = "restored" if undo else "withdrawn"
        print(f"Runs {verb}: {outcome.runs}. Winners changed: {outcome.winners_changed}.")


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    doing = "withdrawn" if worker.withdrawn else "idle" if worker.job is None else f"job {worker.job}"
    return worker.run.id, worker.run.host, doing, worker.device, worker.run.card, some_of(list(worker.builds))


def _print_pins(pins: list[Winner], as_json: bool) -> None:
    if as_json:
        print_json({"items": pins})
    elif pins:
        print_table(("shape", "device", "Triton", "source", "config"), map(_pin_row, pins), notes=3)
    else:
        print("Nothing is pinned.")


def _pin_row(pinned: Winner) -> tuple[str, ...]:
    problem, build = pinned.problem, pinned.problem.build
    subject = f"{problem.kernel} {describe(problem.shape)}"
    return subject, problem.device.name, build.triton, build.source, describe(pinned.config)
