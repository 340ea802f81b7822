"""One shape on one device and build: why its winner wins."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from tiletune.api.dashboard import charts, rates
from tiletune.api.dashboard.rendering import Format, PageNumber, Window
from tiletune.api.dashboard.rendering import page as render
from tiletune.api.dashboard.winner_tables import Current
from tiletune.api.routes.exports import download
from tiletune.api.routes.paging import LARGEST_ID
from tiletune.api.state import Service
from tiletune.core.errors import BadInput
from tiletune.core.finals import beats, passed_trial
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Finals, Status, Trial
from tiletune.core.snapshots import Form
from tiletune.core.values import Config, Shape

router = APIRouter()

MOST_PAST_WINNERS = 20
MOST_CONFIGS = 2000
MOST_POINTS = 400
MOST_FINALISTS = 12
TRIALS_PER_PAGE = 25
FAILURES_PER_PAGE = 10


class Finalist(NamedTuple):
    name: str
    trial: Trial
    verdict: str


@router.get("/shape")
def shape(
    request: Request,
    service: Service,
    tables: Current,
    id: Annotated[int, Query(ge=0, le=LARGEST_ID)],
    x: str = "",
    y: str = "",
    page: PageNumber = 1,
    failures: PageNumber = 1,
    format: Format = "html",
) -> Response:
    reports = service.store.reports
    record = reports.record(id, MOST_PAST_WINNERS, MOST_CONFIGS)
    if format == "csv":
        return download(service.store, Form.CSV, problem_id=id)
    problem, fastest, winner = record.problem, record.fastest, record.own and record.own.winner
    passed, default = record.statuses.get(Status.OK, 0), record.finals.default if record.finals else None
    ranked = Window(page, passed, size=TRIALS_PER_PAGE)
    failed = Window(failures, sum(record.statuses.values()) - passed, "failures", FAILURES_PER_PAGE)
    finalists = _finalists(record.finals, winner.config) if record.finals and winner else []
    parameters, measure = _by_effect(fastest), rates.natural_measure(record.work)
    wanted = (name for name in (x, y, *parameters) if name in parameters)
    heat_axes = list(dict.fromkeys(wanted))[:2]
    ceilings = rates.ceilings_of([problem.device], tables, reports)[problem.device]
    trials = reports.trials(id, True, ranked.start, ranked.size)
    spec, stride = tables.spec(problem.kernel), math.ceil(len(fastest) / MOST_POINTS)
    return render(
        request,
        "shape.html",
        id=id,
        tables=tables,
        spec=spec,
        is_outdated=not _fits(spec, problem.shape),
        record=record,
        winner=winner,
        winner_json=winner and json.dumps(winner.config),
        default=default,
        unit=rates.UNITS[measure],
        achieved=winner and rates.achieved(measure, record.work, winner.time_us),
        ceiling=ceilings.of(measure, problem.shape.get("dtype")),
        finalists=finalists,
        finals_chart=winner
        and charts.finalists([f.trial for f in finalists], [f.name for f in finalists], winner.config),
        ranking_chart=fastest
        and charts.ranking(fastest, {"default": default, "winner": winner.config if winner else None}, stride),
        stride=stride,
        is_cut=len(fastest) == MOST_CONFIGS,
        parameters=parameters,
        heat_axes=heat_axes,
        heat_map=len(heat_axes) == 2 and charts.heat_map(fastest, *heat_axes),
        most_values=charts.MOST_HEAT_VALUES,
        has_more_values=any(len({c.get(name) for c, _ in fastest}) > charts.MOST_HEAT_VALUES for name in heat_axes),
        ranked=ranked,
        trials=trials,
        columns=sorted({name for each in trials for name in each.trial.config}),
        failed=failed,
        failures=reports.trials(id, False, failed.start, failed.size),
    )


def _fits(spec: KernelSpec, stored: Shape) -> bool:
    try:
        spec.shape(stored)
    except BadInput:
        return False
    return True


def _finalists(finals: Finals, config: Config) -> list[Finalist]:
    """Fastest first, each with the finals rule's verdict on it."""
    trials = sorted((each for each in finals.trials if each.status is Status.OK), key=lambda each: each.time_us or 0)
    winner, default, listed = passed_trial(finals, config), passed_trial(finals, finals.default), []
    for rank, trial in enumerate(trials, 1):
        if trial is winner:
            verdict = "no config beat it by more than the noise" if trial is default else "beat the default"
            verdict = verdict if default else "the default failed"
        elif winner and beats(winner, trial):
            verdict = "slower than the winner"
        else:
            verdict = "faster, but it could not win" if winner and beats(trial, winner) else "within the winner's noise"
        if rank <= MOST_FINALISTS or trial is winner or trial is default:
            roles = [name for name, chosen in (("winner", winner), ("default", default)) if trial is chosen]
            listed.append(Finalist(", ".join(roles) or f"no. {rank}", trial, verdict))
    return listed


def _by_effect(fastest: Sequence[tuple[Config, float]]) -> list[str]:
    """The parameters that vary, first those whose worst value costs most."""
    best: dict[str, dict[object, float]] = {name: {} for config, _ in fastest for name in config}
    for config, time_us in fastest:
        # Leaving a parameter out is a choice too.
        for name, times in best.items():
            times.setdefault(config.get(name, ...), time_us)
    effects = {name: math.log(max(times.values()) / fastest[0][1]) for name, times in best.items() if len(times) > 1}
    return sorted(effects, key=lambda name: -effects[name])
