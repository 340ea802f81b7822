"""`tiletune explain`."""

import dataclasses
import os
from typing import Annotated

import typer

from tiletune import client
from tiletune.cli import machine, options
from tiletune.cli.output import print_json, say
from tiletune.client.device import gpu_count


def explain(
    kernel: Annotated[str, typer.Argument(metavar="KERNEL")],
    axes: Annotated[list[str] | None, typer.Argument(metavar="AXIS=V...")] = None,
    url: Annotated[str | None, typer.Option(help="Default: TILETUNE_URL. Token: TILETUNE_TOKEN.")] = None,
    modules: options.Modules = None,
    as_json: options.Json = False,
) -> None:
    """Say which config a program on this machine would launch, from which source, and what it skips."""
    values = options.axes_only(options.assignments(axes))
    machine.require_libraries()
    if not gpu_count():
        say("No GPU in use: answering for the device 'interpreter'.")
    if url:
        os.environ["TILETUNE_URL"] = url
    machine.load_quietly(modules or [])
    explanation = client.explain(kernel, **values)
    if as_json:
        print_json(dataclasses.asdict(explanation))
    else:
        print(explanation)
