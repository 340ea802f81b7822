"""`tiletune best`."""

from typing import Annotated

import typer

from tiletune.cli import machine, options
from tiletune.cli.output import microseconds, print_json
from tiletune.core.devices import Device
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
    elif answer.config is None or answer.build is None:
        print(
            f"match:    default\nNothing is tuned near this shape on {asked.name}, so the kernel uses its own default."
        )
    else:
        build = f"Triton {answer.build.triton}, {answer.build.source}"
        judge = "the default config's result" if answer.checked_against == "default" else "the reference"
        if answer.kernel != kernel:
            print(f"kernel:   {answer.kernel}")
        print(f"config:   {describe(answer.config)}\nmatch:    {answer.match}")
        print(f"time:     {microseconds(answer.time_us)} µs (default: {microseconds(answer.default_time_us)})")
        print(f"measured: {describe(answer.shape or {})} on {answer.device}, {build}")
        print(f"checked:  against {judge}, on {'this' if answer.checked_on_shape else 'another'} shape")
