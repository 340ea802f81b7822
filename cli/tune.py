"""`tiletune tune`."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletune.cli import machine, options
from tiletune.cli.output import microseconds, print_json, print_table, say
from tiletune.cli.shape_files import read_shapes
from tiletune.client.declaration import Tunable
from tiletune.core import grids
from tiletune.core.errors import BadInput, TiletuneError, Unavailable, unknown_kernel
from tiletune.core.values import Shape, canonical, describe
from tiletune.tuner.processes import start_fork_server
from tiletune.tuner.search import DEFAULT_STRATEGY, STRATEGIES
from tiletune.tuner.shapes import valid_shape

if TYPE_CHECKING:
    from tiletune.tuner.sweep import Options, Outcome
    from tiletune.tuner.tuner import Tuner


def tune(
    kernel: Annotated[str | None, typer.Argument(metavar="[KERNEL]", help="May be left out with --suite.")] = None,
    axes: Annotated[list[str] | None, typer.Argument(metavar="[AXIS=V[,V...]]...")] = None,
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
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Tune shapes here and now."""
    machine.require_libraries()
    start_fork_server()  # It imports torch while this process does.

    from tiletune.tuner.compile_pool import CompilePool
    from tiletune.tuner.sweep import Options
    from tiletune.tuner.tuner import Tuner

    settings, given, modules = Options(strategy, budget, seconds, seed, fresh), options.assignments(axes), modules or []
    store = machine.open_for_writing(db)

    with (
        contextlib.closing(CompilePool(modules, trial_seconds)) as pool,
        contextlib.closing(Tuner(store, pool, modules, gpu, trial_seconds)) as tuner,
    ):
        gpus = machine.count_gpus(tuner)
        work = _work(machine.load_quietly(modules), kernel, given, shapes, suite and machine.suite_here(suite, gpus))
        for tunable, shape in work:
            tuner.check_fits(tunable, shape)
        try:
            results, failures = _tune_all(tuner, work, settings)
        except KeyboardInterrupt:
            say("Interrupted. The finished trials are stored; run the same command to go on.")
            raise
        finally:
            with contextlib.suppress(Unavailable):  # The shapes that it cost are reported below.
                machine.share_winners(store, tuner.machine.device)

    _report(tuner.machine.device.name, results, failures, as_json)
    if failures:
        raise typer.Exit(2 if any(isinstance(error, BadInput) for _, _, error in failures) else 1)


def _work(
    tunables: Mapping[str, Tunable], kernel: str | None, given: dict[str, str], file: Path | None, suite: str | None
) -> list[tuple[Tunable, Shape]]:
    """Axes on the command line complete, or replace, those of a file or suite."""
    if kernel is None and (suite is None or file is not None):
        raise BadInput(f"name a kernel ({', '.join(tunables)}), or a suite with --suite")
    if kernel is not None and kernel not in tunables:
        raise unknown_kernel(kernel, tunables)
    chosen = [tunables[kernel]] if kernel else list(tunables.values())
    suites = sorted({name for tunable in chosen for name in tunable.suites})
    if suite is not None and suite not in suites:
        raise BadInput(f"unknown suite {suite!r}; known suites: {', '.join(suites) or 'none'}")

    work: dict[tuple[str, str], tuple[Tunable, Shape]] = {}
    for tunable in chosen:
        bases = list(grids.expand(tunable.suites.get(suite, ()))) if suite else []
        bases += read_shapes(file, tunable.spec, given) if file else []
        for base in bases if suite or file else [{}]:
            for values in grids.expand([{name: text.split(",") for name, text in given.items()}]):
                shape = valid_shape(tunable, {**base, **values})
                work.setdefault((tunable.name, canonical(shape)), (tunable, shape))
    return list(work.values())


def _tune_all(
    tuner: "Tuner", work: list[tuple[Tunable, Shape]], settings: "Options"
) -> tuple[list[tuple[Tunable, "Outcome"]], list[tuple[Tunable, Shape, TiletuneError]]]:
    from tiletune.cli.progress import ProgressBar

    results, failures = [], []
    with ProgressBar(len(work)) as bar:
        for tunable, shape in work:
            bar.begin(f"{tunable.name} {describe(tunable.spec.brief(shape))}")
            try:
                results.append((tunable, tuner.tune(tunable, shape, settings, bar)))
            except TiletuneError as error:
                failures.append((tunable, shape, error))
    return results, failures


def _report(
    device: str,
    results: list[tuple[Tunable, "Outcome"]],
    failures: list[tuple[Tunable, Shape, TiletuneError]],
    as_json: bool,
) -> None:
    entries = [_entry(outcome) for _, outcome in results]
    if as_json:
        failed = [{"kernel": tunable.name, "shape": shape, "error": str(error)} for tunable, shape, error in failures]
        print_json({"device": device, "results": entries, "failures": failed})
    elif results:
        rows = [
            (
                f"{tunable.name} {describe(tunable.spec.brief(entry['shape']))}",
                microseconds(entry["default_time_us"]),
                microseconds(entry["time_us"]),
                f"{entry['speedup']:.2f}x" if entry["speedup"] else "",
                ", ".join(f"{count} {status}" for status, count in entry["trials"].items()),
                describe(entry["config"]),
            )
            for (tunable, _), entry in zip(results, entries, strict=True)
        ]
        print_table(("shape", "default µs", "best µs", "speed-up", "trials", "best config"), rows, device)
    for reason in sorted({entry["disturbed"] for entry in entries if entry["disturbed"]}):
        say(f"warning: timings may be off, as {reason}; tune again with --fresh when the card is free")
    for _, _, error in failures:
        say(f"error: {error}")


def _entry(outcome: "Outcome") -> dict[str, Any]:
    winner = outcome.winner
    return {
        "kernel": winner.problem.kernel,
        "shape": winner.problem.shape,
        "config": winner.config,
        "time_us": winner.time_us,
        "default_config": outcome.default,
        "default_time_us": winner.default_time_us,
        "speedup": winner.default_time_us and winner.default_time_us / winner.time_us,
        "trials": outcome.statuses,
        "measured": outcome.measured,
        "disturbed": winner.disturbed,
        "seconds": outcome.seconds,
    }
