"""`tiletune tune`."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.backends import open_backend
from tiletune.backends.http import check_may_upload
from tiletune.cli import machine, options
from tiletune.cli.output import say
from tiletune.cli.shape_files import read_shapes
from tiletune.cli.tune_report import Failure, Report
from tiletune.client.kernel import Kernel
from tiletune.core import grids
from tiletune.core.errors import BadInput, NotFound, Unavailable
from tiletune.core.names import full_name
from tiletune.core.tasks import SearchOptions, TaskFailure, TaskResult, TuningTask
from tiletune.core.values import Config, canonical
from tiletune.tuner.processes.fork_server import start_fork_server
from tiletune.tuner.search import DEFAULT_STRATEGY, STRATEGIES, check_strategy
from tiletune.tuner.shapes import check_fits, task_for

if TYPE_CHECKING:
    from tiletune.tuner.tuner import Tuner


def tune(
    kernel: Annotated[
        str | None, typer.Argument(metavar="[KERNEL]", help="May be left out with --suite. With --run, the command.")
    ] = None,
    axes: Annotated[list[str] | None, typer.Argument(metavar="[AXIS=V[,V...]]...")] = None,
    run: Annotated[
        bool, typer.Option("--run", help="Tune what a program launches: tiletune tune --run -- python app.py")
    ] = False,
    shapes: Annotated[Path | None, typer.Option(help="A CSV or JSON file of shapes.")] = None,
    suite: Annotated[str | None, typer.Option(help="A named set of shapes; `tiletune kernels` lists them.")] = None,
    strategy: Annotated[str, typer.Option(help=f"One of {', '.join(STRATEGIES)}.")] = DEFAULT_STRATEGY,
    budget: Annotated[
        int | None,
        typer.Option(help="Configs per shape, earlier trials included. Default: 128, or 64 near a tuned shape."),
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="Time for the search of each shape.")] = None,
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
    if run and (kernel is None or shapes or suite):
        raise BadInput("--run takes a command, and no --shapes or --suite: tiletune tune --run -- python app.py")
    check_strategy(strategy)
    if url := url and options.service_url(url, db):
        check_may_upload(url)
    machine.require_libraries()
    start_fork_server()  # It imports torch while this process does.

    from tiletune.cli.program import record_program
    from tiletune.tuner.compile.pool import CompilePool
    from tiletune.tuner.tuner import Tuner

    settings, modules = SearchOptions(strategy, budget, seconds, seed, fresh), modules or []
    given, report = options.assignments(None if run else axes), Report()

    with (
        contextlib.closing(open_backend(url, db, writes=True)) as backend,
        contextlib.closing(CompilePool(modules, trial_seconds)) as pool,
        contextlib.closing(Tuner(backend, pool, modules, gpu, trial_seconds)) as tuner,
        tempfile.TemporaryDirectory(prefix="tiletune-", ignore_cleanup_errors=True) as folder,
    ):
        if not url and os.environ.get("TILETUNE_URL"):
            say(f"The results go to {backend.name}, not to the service in TILETUNE_URL; --url sends them there.")
        gpus, kernels = machine.count_gpus(tuner), machine.load_quietly(modules)
        if run:
            tune_now = functools.partial(_tune_now, tuner, settings)
            work = record_program(
                [kernel or "", *(axes or ())], Path(folder), kernels, settings, report, as_json, tune_now
            )
        else:
            work = _tasks(tuner, settings, kernels, kernel, given, shapes, suite and machine.suite_here(suite, gpus))
            for task in work:
                check_fits(task, tuner.machine)
        try:
            _tune_all(tuner, work, report)
        except KeyboardInterrupt:
            say("Interrupted. The finished trials are stored; run the same command to go on.")
            raise
        finally:
            with contextlib.suppress(Unavailable):  # The shapes that it cost are reported below.
                backend.share(tuner.machine.device)

    report.show(tuner.machine.device.name, as_json)
    if report.exit_code:
        raise typer.Exit(report.exit_code)


def _tasks(
    tuner: "Tuner",
    settings: SearchOptions,
    tunables: Mapping[str, Kernel],
    kernel: str | None,
    given: dict[str, str],
    file: Path | None,
    suite: str | None,
) -> list[TuningTask]:
    """Axes on the command line complete, or replace, those of a file or suite."""
    if kernel is None and (suite is None or file is not None):
        names = ", ".join(name for name, each in tunables.items() if each.has_inputs)
        raise BadInput(f"name a kernel ({names}), a suite with --suite, or a program with --run")
    try:
        chosen = [tunables[full_name(kernel, tunables)]] if kernel else list(tunables.values())
    except NotFound as error:
        raise NotFound(f"{error}; for one of your own, name its module with --kernels") from error
    suites = sorted({name for tunable in chosen for name in tunable.suites})
    if suite is not None and suite not in suites:
        raise BadInput(f"unknown suite {suite!r}; known suites: {', '.join(suites) or 'none'}")

    work: dict[tuple[str, str], TuningTask] = {}
    for tunable in chosen:
        bases = list(grids.expand(tunable.suites.get(suite, ()))) if suite else []
        bases += read_shapes(file, tunable.spec, given) if file else []
        for base in bases if suite or file else [{}]:
            for values in grids.expand([options.value_lists(given, tunable.spec)]):
                shape = tuner.complete_shape(tunable, {**base, **values})
                work.setdefault((tunable.name, canonical(shape)), task_for(tunable, shape, settings))
    return list(work.values())


def _tune_now(tuner: "Tuner", settings: SearchOptions, task: TuningTask) -> Config | None:
    """Whatever goes wrong here is reported when the launch is tuned again, after the program has ended."""
    say(f"The program reads the best_config of {task.spec.name}, so it waits while that launch is tuned.")
    (result,) = tuner.run([dataclasses.replace(task, options=settings)])
    tuner.rest()
    return result.winner.config if isinstance(result, TaskResult) else None


def _tune_all(tuner: "Tuner", tasks: list[TuningTask], report: Report) -> None:
    from tiletune.cli.progress import ProgressBar

    report.kernels = {task.spec.name for task in tasks}
    with ProgressBar(len(tasks), report.title) as bar:
        for result in tuner.run(tasks, bar):
            if isinstance(result, TaskFailure):
                report.failures.append(Failure(result.task.spec.name, result.task.shape, result.error))
            else:
                report.results.append(result)
