"""`tiletune jobs`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tiletune.cli import options
from tiletune.cli.desk import Desk, Document, open_desk, spec_of
from tiletune.cli.output import print_json, print_table, say
from tiletune.cli.shape_files import read_shapes
from tiletune.core import grids, snapshots
from tiletune.core.errors import BadInput, Unavailable
from tiletune.core.jobs import JobRequest, JobState
from tiletune.core.records import Build
from tiletune.core.values import describe

POLL_SECONDS = 0.5

app = typer.Typer(help="List, submit and cancel jobs.", rich_markup_mode=None)

JobId = Annotated[int, typer.Argument(metavar="ID", min=0)]
State = Annotated[JobState | None, typer.Option(help="Only jobs in this state.")]
Limit = Annotated[int, typer.Option(min=1, max=1000, help="The newest so many.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the job to its end; exit with 1 unless it is done.")]


@app.callback(invoke_without_command=True)
def jobs(
    context: typer.Context,
    state: State = None,
    limit: Limit = 50,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    if context.invoked_subcommand is None:
        list_jobs(state, limit, url, db, as_json)
    else:
        # Options before the subcommand count as its own.
        shared: dict[str, Any] = {"url": url, "db": db, "as_json": as_json, "state": state, "limit": limit}
        context.default_map = {context.invoked_subcommand: {name: value for name, value in shared.items() if value}}


@app.command("list")
def list_jobs(
    state: State = None,
    limit: Limit = 50,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """List jobs, newest first. This is the default."""
    found = open_desk(url, db).jobs(state, limit)
    if as_json:
        print_json({"items": found})
    elif found:
        _print_jobs(found)
    else:
        print("No jobs. `tiletune jobs submit` queues one.")


@app.command()
def submit(
    kernel: Annotated[str, typer.Argument(metavar="KERNEL")],
    axes: Annotated[list[str] | None, typer.Argument(metavar="[AXIS=V[,V...]]...")] = None,
    device: options.FleetDevice = None,
    shapes: Annotated[Path | None, typer.Option(help="A CSV or JSON file of shapes.")] = None,
    budget: Annotated[int | None, typer.Option(help="Configs per shape.")] = None,
    priority: Annotated[int, typer.Option(help="From -100 to 100; higher goes first. Misses have -1.")] = 0,
    triton: options.TritonVersion = None,
    source: options.SourceHash = None,
    wait: Wait = False,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Queue every combination of the values as one job."""
    if (triton is None) != (source is None):
        raise BadInput("a build is named by --triton and --source together; `tiletune workers --json` shows them")
    given, desk = options.assignments(axes), open_desk(url, db)
    spec = spec_of(desk, kernel)
    bases = read_shapes(shapes, spec, given) if shapes else [{}]
    grid = options.value_lists(given, spec)
    asked = [base | values for base in bases for values in grids.expand([grid])]
    build = None if triton is None or source is None else Build(triton, source)
    job = desk.submit(JobRequest(kernel, device or only_device(desk), asked, budget, priority, build))
    _show(desk, job, wait, as_json)


@app.command()
def show(
    job_id: JobId,
    wait: Wait = False,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Show a job's progress, and why it waits or failed."""
    desk = open_desk(url, db)
    _show(desk, desk.job(job_id), wait, as_json)


@app.command()
def cancel(job_id: JobId, url: options.Url = None, db: options.Database = None, as_json: options.Json = False) -> None:
    """Cancel a job. The trials measured so far are kept."""
    desk = open_desk(url, db)
    _show(desk, desk.cancel(job_id), False, as_json)


def only_device(desk: Desk) -> str:
    names = sorted({device["name"] for device in desk.devices()})
    # The shipped results make devices known that nobody here has.
    shipped = {winner.problem.device.name for winner in snapshots.shipped().winners}
    own = {worker["device"] for worker in desk.workers()} | (set(names) - shipped) or names
    if len(own) != 1:
        raise BadInput(f"name the device with --device; known devices: {', '.join(names) or 'none'}")
    return str(next(iter(own)))


def _show(desk: Desk, job: Document, wait: bool, as_json: bool) -> None:
    told = None
    while wait and job["state"] in (JobState.QUEUED, JobState.RUNNING):
        if (news := f"job {job['id']}: {job['state']}, {_shapes_done(job)} shapes. {job['waiting'] or ''}") != told:
            say((told := news).strip())
        time.sleep(POLL_SECONDS)
        try:
            job = desk.job(job["id"])
        except Unavailable as error:
            job["waiting"] = str(error)
    if as_json:
        print_json(job)
    else:
        _print_jobs([{**job, "error": None, "waiting": None}])
        for name in ("waiting", "error"):
            if job[name]:
                print(f"{name}: {job[name]}")
    if wait and job["state"] != JobState.DONE:
        raise typer.Exit(1)


def _print_jobs(found: list[Document]) -> None:
    rows = [
        (
            *(str(job["id"]), job["state"], job["kernel"], job["device"], str(job["priority"])),
            *(_shapes_done(job), str(job["progress"]["trials"])),
            describe(job["shapes"][0]) + (", …" if job["shapes"][1:] else ""),
            f"{job['waiting'] or job['error'] or ''}".partition("\n")[0][:200] or _origin(job),
        )
        for job in found
    ]
    print_table(("job", "state", "kernel", "device", "priority", "done", "trials", "shapes", "note"), rows)


def _shapes_done(job: Document) -> str:
    return f"{job['progress']['shapes_done']}/{len(job['shapes'])}"


def _origin(job: Document) -> str:
    return f"misses reported: {job['reports']}" if job["origin"] == "miss" else ""
