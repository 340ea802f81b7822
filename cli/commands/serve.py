"""`tiletune serve` and `tiletune up`."""

import contextlib
from typing import Annotated

import typer

from tiletune.cli import options
from tiletune.cli.output import say
from tiletune.cli.serving import HOST, PORT, listen, local_workers, run_service
from tiletune.compat.environment import missing_library
from tiletune.core import snapshots
from tiletune.core.jobs import LEASE_SECONDS

Host = Annotated[str, typer.Option(help="Any address but loopback needs a token, such as TILETUNE_TOKEN.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]


def serve(
    host: Host = HOST,
    port: Port = PORT,
    lease_seconds: Annotated[
        float, typer.Option(min=1, max=86400, help="How long a silent worker keeps its shape.")
    ] = LEASE_SECONDS,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Run the service."""
    from tiletune.store import Store

    with listen(host, port) as listener, contextlib.closing(Store(db, lease_seconds, writes=True)) as store:
        run_service(listener, store, as_json)


def up(
    host: Host = HOST,
    port: Port = PORT,
    modules: options.Modules = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Run the service and a worker per GPU, with the shipped results, and queue the starter suite."""
    from tiletune.store import Store

    with listen(host, port) as listener, contextlib.closing(Store(db, writes=True)) as store:
        store.merge(snapshots.shipped_archive())
        if reason := missing_library():
            say(f"No worker is started: {reason}.")
        with contextlib.nullcontext() if reason else local_workers(db, modules or []):
            run_service(listener, store, as_json)
