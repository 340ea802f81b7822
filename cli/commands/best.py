"""`tiletune best`."""

import contextlib
import dataclasses
import json
from typing import Annotated, Any

import typer

from tiletune.cli import options
from tiletune.cli.output import microseconds, print_json, say
from tiletune.client.device import probe
from tiletune.client.winners import http
from tiletune.compat.environment import missing_library
from tiletune.core.devices import INTERPRETER, Device
from tiletune.core.errors import BadInput
from tiletune.core.values import describe

REQUEST_SECONDS = 10


def best(
    kernel: Annotated[str, typer.Argument(metavar="KERNEL")],
    axes: Annotated[list[str] | None, typer.Argument(metavar="AXIS=V...")] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Default: this machine's.")] = None,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Print the config that is served for a shape."""
    url = options.service_url(url, db)
    values, asked = options.axes_only(options.assignments(axes)), Device(device) if device else _local_device()
    if url:
        answer = _ask_service(url, kernel, values, asked)
    else:
        from tiletune.store import Store

        store = Store(db)
        with contextlib.closing(store.database):
            view = store.view()
        answer = dataclasses.asdict(view.best(kernel, values, asked if asked.arch else view.describe(asked.name)))

    if as_json:
        print_json(answer)
    elif answer["config"] is None:
        print(
            f"match:    default\nNothing is tuned near this shape on {asked.name}, so the kernel uses its own default."
        )
    else:
        build = answer["build"]
        if answer["kernel"] != kernel:
            print(f"kernel:   {answer['kernel']}")
        print(f"config:   {describe(answer['config'])}\nmatch:    {answer['match']}")
        print(f"time:     {microseconds(answer['time_us'])} µs (default: {microseconds(answer['default_time_us'])})")
        print(
            f"measured: {describe(answer['shape'])} on {answer['device']}, Triton {build['triton']}, {build['source']}"
        )
        by_default = answer.get("checked_against") == "default"
        judge = "the default config's result" if by_default else "the reference"
        print(f"checked:  against {judge}, on {'this' if answer.get('checked_on_shape') else 'another'} shape")


def _local_device() -> Device:
    if missing_library():
        raise BadInput("this machine cannot run kernels, so it has no device of its own; name one with --device")
    if (device := probe()) == INTERPRETER:
        say("No GPU in use: answering for the device 'interpreter'.")
    return device


def _ask_service(url: str, kernel: str, values: dict[str, str], device: Device) -> dict[str, Any]:
    described = {"device": device.name, "arch": device.arch, "shared_memory": device.shared_memory}
    content = http.get(url, "/v1/best", {"kernel": kernel, **described, **values}, REQUEST_SECONDS)
    try:
        answer = dict(json.loads(content))
        answer["match"]
    except (ValueError, TypeError, KeyError) as error:
        raise http.not_our_service(url) from error
    return answer
