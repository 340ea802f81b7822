"""`tiletune tune`."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tiletune.backends import open_backend
from tiletune.backends.http import check_may_upload
from tiletune.cli import machine, models, options, server_files, tuning
from tiletune.cli.output import say
from tiletune.cli.time_limit import TimeLimit
from tiletune.cli.tune_report import Report
from tiletune.core.errors import BadInput, Unavailable
from tiletune.core.tasks import SearchOptions
from tiletune.tuner.processes.fork_server import start_fork_server
from tiletune.tuner.recording.options import RecordingOptions
from tiletune.tuner.search import DEFAULT_STRATEGY, STRATEGIES, check_strategy
from tiletune.tuner.shapes import check_fits


def tune(
    kernel: Annotated[
        str | None,
        typer.Argument(metavar="[KERNEL]", help="May be left out with --model or --suite. With --run, the command."),
    ] = None,
    axes: Annotated[list[str] | None, typer.Argument(metavar="[AXIS=V[,V...]]...")] = None,
    run: Annotated[
        bool, typer.Option("--run", help="Tune what a program launches: tiletune tune --run -- python app.py")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="With --run, tune only these kernels. May be repeated.")
    ] = None,
    whole_storages: Annotated[
        bool, typer.Option("--whole-storages", help="With --run, record all of each tensor's storage.")
    ] = False,
    shapes: Annotated[Path | None, typer.Option(help="A CSV or JSON file of shapes.")] = None,
    suite: Annotated[str | None, typer.Option(help="A named set of shapes; `tiletune kernels` lists them.")] = None,
    model: models.ModelPath = None,
    tp: models.TensorRanks = None,
    ep: models.ExpertRanks = None,
    tokens: models.Tokens = None,
    framework: models.ForFramework = None,
    dry_run: models.DryRun = False,
    strategy: Annotated[str, typer.Option(help=f"One of {', '.join(STRATEGIES)}.")] = DEFAULT_STRATEGY,
    budget: Annotated[
        int | None,
        typer.Option(help="Most configs per shape, with earlier trials. Default: 128, or 64 near a tuned shape."),
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="Time for the search of each shape.")] = None,
    total_seconds: Annotated[float | None, typer.Option(help="Time for tuning all the shapes.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Seeds the search and the inputs.")] = 0,
    fresh: Annotated[bool, typer.Option("--fresh", help="Measure again what is stored already.")] = False,
    gpu: Annotated[int, typer.Option(min=0, help="Which GPU to tune on.")] = 0,
    trial_seconds: options.TrialSeconds = options.TRIAL_SECONDS,
    modules: options.Modules = None,
    url: Annotated[
        str | None,
        typer.Option(help="Store the results in this service, not a database. Token: a worker's, in TILETUNE_TOKEN."),
    ] = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Tune shapes here and now."""
    asked = models.ModelOptions(model, tp, ep, tokens, framework)
    of_model = models.model_shapes(asked, kernel, axes, bool(run or shapes or suite))
    if run and dry_run:
        raise BadInput("--dry-run cannot list the shapes of --run, which only running the program shows")
    if run and (kernel is None or shapes or suite):
        raise BadInput("--run takes a command, and no --shapes or --suite: tiletune tune --run -- python app.py")
    if not run and (only or whole_storages):
        raise BadInput("--only and --whole-storages need --run; without it, name the kernel")
    check_strategy(strategy)
    limit = TimeLimit(total_seconds)
    if dry_run and of_model:
        return models.print_model_shapes(of_model, as_json)
    server_files.require_server_of(kernel)
    if dry_run:
        machine.require_libraries()
        declared = machine.load_quietly(modules or [])
        chosen = tuning.shapes_from_arguments(declared, kernel, options.assignments(axes), shapes, suite)
        return models.print_shapes([(each.spec, each.parse_shape(values)) for each, values in chosen], as_json)
    if url := url and options.service_url(url, db):
        check_may_upload(url)
    machine.require_libraries()
    start_fork_server()  # It imports torch while this process does.

    from tiletune.cli.program import record_program
    from tiletune.tuner.compile.pool import CompilePool
    from tiletune.tuner.tuner import Tuner

    settings, modules = SearchOptions(strategy, budget, seconds, seed, fresh), modules or []
    given, report = options.assignments(None if run or of_model else axes), Report()

    with (
        contextlib.closing(open_backend(url, db, writes=True)) as backend,
        contextlib.closing(CompilePool(modules, trial_seconds)) as pool,
        contextlib.closing(Tuner(backend, pool, modules, gpu, trial_seconds, opens_gpu=not run)) as tuner,
        tempfile.TemporaryDirectory(prefix="tiletune-", ignore_cleanup_errors=True) as folder,
    ):
        if not url and os.environ.get("TILETUNE_URL"):
            say(f"The results go to {backend.name}, not to the service in TILETUNE_URL; --url sends them there.")
        gpus, kernels = machine.count_gpus(), machine.load_quietly(modules)
        device = tuner.machine.device  # A GPU that cannot be used is reported before any program runs.
        if run:
            tune_now = functools.partial(tuning.tune_for_program, tuner, settings, limit)
            command, wanted = [kernel or "", *(axes or ())], RecordingOptions(tuple(only or ()), whole_storages)
            work = record_program(command, Path(folder), wanted, kernels, settings, report, as_json, tune_now)
        else:
            suite = suite and machine.suite_here(suite, gpus)
            if of_model:
                chosen = tuning.shapes_of_model(kernels, of_model)
            else:
                chosen = tuning.shapes_from_arguments(kernels, kernel, given, shapes, suite)
            work = tuning.tasks_for(tuner, settings, chosen)
            for task in work:
                check_fits(task, tuner.machine)
            if of_model:
                models.record(backend, of_model, device.name)
        try:
            tuning.tune_all(tuner, work, report, limit)
        except KeyboardInterrupt:
            say("Interrupted. The finished trials are stored; run the same command to go on.")
            raise
        finally:
            with contextlib.suppress(Unavailable):  # The shapes that it cost are reported below.
                backend.share(device)

    report.show(device.name, as_json)
    if report.exit_code:
        raise typer.Exit(report.exit_code)
