"""Collects the commands, and turns errors into one message and an exit code."""

import logging
import signal
import sys
import warnings
from typing import Any

import typer
from typer.core import TyperGroup

from tiletune.cli.commands import best, doctor, explain, fleet, jobs, kernels, replay, serve, transfer, tune, worker
from tiletune.cli.output import say
from tiletune.core import passwords
from tiletune.core.errors import BadInput, TiletuneError


class Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Typer exports no class for its usage errors, which quote the words that they did not expect.
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = _without_passwords(message)
            raise


def _without_passwords(message: str) -> str:
    """An address may have been given where none belongs, or split by the shell."""
    for word in sorted(filter(passwords.may_hold_password, sys.argv[1:]), key=len, reverse=True):
        for spelling in (word, repr(word)[1:-1]):
            message = message.replace(spelling, passwords.beginning(word))
    return message


app = typer.Typer(
    cls=Commands,
    help="Tune Triton kernels once per GPU model, and serve the winners.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    serve.up,
    tune.tune,
    best.best,
    explain.explain,
    transfer.export,
    serve.serve,
    worker.worker,
    fleet.workers,
    fleet.pin,
    fleet.withdraw,
    kernels.kernels,
    doctor.doctor,
    replay.replay,
):
    app.command()(command)
app.command("import")(transfer.import_)
app.add_typer(jobs.app, name="jobs")


def run() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("tiletune").setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="tiletune")
    except TiletuneError as error:
        say(f"error: {_without_passwords(str(error))}")
        return 2 if isinstance(error, BadInput) else 1
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else 1
    return 0
