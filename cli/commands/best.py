"""`tiletune best`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from tiletune.cli import machine, options
from tiletune.cli.output import microseconds, print_fields, print_json
from tiletune.core.devices import Device
from tiletune.core.lookup.index import Answer
from tiletune.core.values import describe


def best(
    kernel: Annotated[str, typer.Argument(metavar="KERNEL")],
    axes: Annotated[list[str] | None, typer.Argument(metavar="AXIS=V...")] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Default: this machine's.")] = None,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Print the config that is served for a shape."""
    values, asked = options.axes_only(options.assignments(axes)), Device(device) if device else machine.local_device()
    with options.backend_for(url, db) as backend:
        answer = backend.best(kernel, values, asked)
    if as_json:
        print_json(answer)
    else:
        print_fields(_fields(answer, kernel, asked))


def _fields(answer: Answer, kernel: str, device: Device) -> Iterator[tuple[str, str]]:
    if answer.config is None or answer.build is None:
        yield "match", answer.match
        yield "config", f"the kernel's own default, as nothing is tuned near this shape on {device.name}"
        return
    build = f"Triton {answer.build.triton}, {answer.build.source}"
    judge = "the default config's result" if answer.checked_against == "default" else "the reference"
    if answer.kernel != kernel:
        yield "kernel", answer.kernel
    yield "config", describe(answer.config)
    yield "match", answer.match
    yield "time", f"{microseconds(answer.time_us)} µs (default: {microseconds(answer.default_time_us)})"
    yield "measured", f"{describe(answer.shape or {})} on {answer.device}, {build}"
    yield "checked", f"against {judge}, on {'this' if answer.checked_on_shape else 'another'} shape"
