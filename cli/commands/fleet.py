"""`tiletune workers`, `tiletune pin` and `tiletune withdraw`."""

import contextlib
import json
from typing import Annotated

import typer

from tiletune.cli import options
from tiletune.cli.commands.jobs import only_device
from tiletune.cli.desk import Desk, open_desk
from tiletune.cli.output import print_json, print_table
from tiletune.core import limits
from tiletune.core.errors import BadInput, some_of
from tiletune.core.overrides import Pin
from tiletune.core.values import Config, describe

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

Undo = Annotated[bool, typer.Option("--undo", help="Take it back.")]


def workers(url: options.Url = None, db: options.Database = None, as_json: options.Json = False) -> None:
    """List the workers that are present."""
    found = open_desk(url, db).workers()
    if as_json:
        print_json({"items": found})
    elif found:
        rows = [
            (
                *(worker["run"]["id"], worker["run"]["host"], worker["run"]["card"], worker["device"]),
                "withdrawn" if worker["withdrawn"] else "idle" if worker["job"] is None else f"job {worker['job']}",
                some_of(list(worker["builds"])),
            )
            for worker in found
        ]
        print_table(("run", "host", "card", "device", "doing", "kernels"), rows)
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
    desk = open_desk(url, db)
    if kernel is None:
        return _list_pins(desk, as_json)
    chosen = None if config is None else _read_config(config)
    answer = desk.pin(Pin(kernel, device or only_device(desk), options.assignments(axes), chosen, triton, source))
    if as_json:
        return print_json(answer)
    return print(f"Now served ({answer['match']}): {describe(answer['config'] or {}) or 'the default config'}")


def withdraw(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="A run's id, a card or a host.")],
    undo: Undo = False,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Stop trusting what a worker has measured so far. Winners follow; its trials stay stored."""
    outcome = open_desk(url, db).set_withdrawn(worker, not undo)
    if as_json:
        print_json(outcome)
    else:
        verb = "restored" if undo else "withdrawn"
        print(f"Runs {verb}: {outcome['runs']}. Winners changed: {outcome['winners_changed']}.")


def _list_pins(desk: Desk, as_json: bool) -> None:
    pins = desk.pins()
    if as_json:
        return print_json({"items": pins})
    rows = [
        (
            f"{(problem := each['problem'])['kernel']} {describe(problem['shape'])}",
            *(problem["device"]["name"], problem["build"]["triton"], problem["build"]["source"]),
            describe(each["config"]),
        )
        for each in pins
    ]
    return print_table(("shape", "device", "Triton", "source", "config"), rows) if rows else print("Nothing is pinned.")


def _read_config(text: str) -> Config:
    if text.lstrip().startswith("{"):
        try:
            config: Config = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"cannot read --config as JSON: {error}") from error
    else:
        pairs = [word.partition("=") for word in text.replace(",", " ").split()]
        if not pairs or not all(equals for _, equals, _ in pairs):
            raise BadInput(f"cannot read --config {text!r}; write it like 'BLOCK=512 num_warps=4', or as JSON")
        config = {name: value for name, _, value in pairs}
        for name, value in config.items():
            with contextlib.suppress(ValueError):
                config[name] = json.loads(_PYTHON_WORDS.get(value) or value)
    limits.check_values("config", config)
    return config
