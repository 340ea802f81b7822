"""The queue, one job's progress, and the forms that submit and cancel."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from tiletune.api.dashboard.rendering import ROWS, Fields, Format, PageNumber, Window, link, table_file
from tiletune.api.dashboard.rendering import page as render
from tiletune.api.dashboard.winner_tables import Current, WinnerTables
from tiletune.api.routes.paging import LARGEST_ID, Cursor
from tiletune.api.state import Service
from tiletune.core import ceilings, grids, limits, typed_numbers
from tiletune.core.axes import Axis
from tiletune.core.devices import INTERPRETER, device_key
from tiletune.core.errors import BadInput, NotFound
from tiletune.core.jobs import INTERPRETER_BUDGET, Job, JobRequest, JobState
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.names import short_name
from tiletune.core.records import Build
from tiletune.core.values import Shape, describe
from tiletune.store import Store
from tiletune.store.reports import Step

router = APIRouter()

JOBS_PER_PAGE = 25
MOST_TABS = 12
_RESULT_COLUMNS = "triton", "source", "time_us", "default_time_us", "config", "recorded_elsewhere"

JobId = Annotated[int, Query(ge=0, le=LARGEST_ID)]


@router.get("/jobs")
def jobs(
    request: Request,
    service: Service,
    tables: Current,
    state: JobState | Literal[""] = "",
    before: Cursor = None,
    format: Format = "html",
) -> Response:
    """The other parameters fill in the form."""
    if format == "csv":
        header = "job", "kernel", "device", "state", "origin", "priority", "shapes", "shapes_done", "trials", "note"
        return table_file("jobs", (*header, "created_at", "ended_at"), _all_jobs(service.store, state or None))
    return _queue_page(request, service.store, tables, dict(request.query_params), state or None, before)


@router.post("/jobs")
def submit(request: Request, service: Service, tables: Current, fields: Fields) -> Response:
    form = dict(fields)
    try:
        job = service.store.queue.submit(_request(tables.spec(form.get("kernel", "")), form))
    except BadInput as error:
        return _queue_page(request, service.store, tables, form, None, None, refusal=str(error))
    return RedirectResponse(link("job", id=job.id), 303)


@router.post("/ceilings")
def measure_ceilings(service: Service, fields: Fields) -> Response:
    for kernel, shapes in ceilings.SHAPES.items():
        service.store.queue.submit(JobRequest(kernel, dict(fields).get("device", ""), list(grids.expand(shapes))))
    return RedirectResponse("jobs", 303)


@router.get("/job")
def job(request: Request, service: Service, id: JobId, page: PageNumber = 1, format: Format = "html") -> Response:
    found, reports = service.store.queue.job(id), service.store.reports
    if format == "csv":
        batches = (found.shapes[start : start + ROWS] for start in range(0, len(found.shapes), ROWS))
        rows = [_step_row(found, step) for batch in batches for step in reports.steps(found, batch)]
        return table_file(f"job-{id}", ("shape", "device", "open", *_RESULT_COLUMNS), rows)
    window = Window(page, len(found.shapes))
    steps = reports.steps(found, found.shapes[window.start : window.stop])
    return render(request, "job.html", job=found, steps=steps, window=window)


@router.post("/cancel")
def cancel(service: Service, id: JobId) -> Response:
    return RedirectResponse(link("job", id=service.store.queue.cancel(id).id), 303)


def _queue_page(
    request: Request,
    store: Store,
    tables: WinnerTables,
    form: Mapping[str, str],
    state: JobState | None,
    before: int | None,
    refusal: str | None = None,
) -> Response:
    names = sorted(tables.specs, key=lambda name: (name in ceilings.SHAPES, "." in name, name))
    try:
        spec = tables.spec(form.get("kernel") or names[0])
    except BadInput as error:
        if not (refusal or isinstance(error, NotFound)):
            raise
        spec = tables.specs[names[0]]
    listed, staffed = store.queue.jobs(before, JOBS_PER_PAGE + 1, state), [w.device for w in store.queue.workers()]
    return render(
        request,
        "jobs.html",
        422 if refusal else 200,
        spec=spec,
        tabs={name: short_name(name, names) for name in [*names[:MOST_TABS], spec.name]},
        more_kernels=len(names) > MOST_TABS,
        devices=list(dict.fromkeys([*staffed, *(device.name for device in tables.devices)]))[:ROWS],
        form=form,
        refusal=refusal,
        state=state,
        states=list(JobState),
        jobs=listed[:JOBS_PER_PAGE],
        before=before,
        older=listed[JOBS_PER_PAGE - 1].id if len(listed) > JOBS_PER_PAGE else None,
    )


def _request(spec: KernelSpec, form: Mapping[str, str]) -> JobRequest:
    device, budget = form.get("device", "").strip(), _whole_number(form, "budget")
    if budget is None and device_key(device) == INTERPRETER.key:
        budget = INTERPRETER_BUDGET
    build = Build(form["triton"], form.get("source", "")) if form.get("triton") else None
    return JobRequest(spec.name, device, _shapes(spec, form), budget, _whole_number(form, "priority") or 0, build)


def _shapes(spec: KernelSpec, form: Mapping[str, str]) -> list[Shape]:
    """A button sends one shape as JSON, as a text value may hold a comma."""
    if "shape" in form:
        try:
            return [dict(json.loads(form["shape"]))]
        except (ValueError, TypeError) as error:
            raise BadInput("the shape must be a JSON object") from error
    grid: dict[str, Sequence[str]] = {}
    for axis in spec.axes:
        if text := form.get(f"axis.{axis.name}", "").strip():
            grid[axis.name] = _numbers(axis, text) if _holds_numbers(axis, text) else [text]
            for value in grid[axis.name]:
                typed_numbers.check_one(axis, value)
    limits.check_count("shapes", range(min(math.prod(map(len, grid.values())), 10**9)), limits.MOST_SHAPES, least=1)
    return list(grids.expand([grid]))


def _holds_numbers(axis: Axis, text: str) -> bool:
    """Text may hold spaces, so it is never split."""
    if axis.kind == "any" and (words := text.replace(",", " ").split()):
        return not any(isinstance(axis.parse(word), str) for word in words)
    return axis.kind in ("int", "float")


def _numbers(axis: Axis, text: str) -> list[str]:
    if "," in text.replace(", ", " "):
        raise BadInput(f"axis {axis.name!r}: {text!r:.60} could be one number or several; put a space between values")
    typed_numbers.check_list(axis, text)
    return text.replace(",", " ").split()


def _whole_number(form: Mapping[str, str], name: str) -> int | None:
    try:
        return int(text) if (text := form.get(name, "").strip()) else None
    except ValueError as error:
        raise BadInput(f"the {name} must be a whole number, not {text!r:.60}") from error


def _step_row(job: Job, step: Step) -> Sequence[object]:
    result: Sequence[object] = [None] * len(_RESULT_COLUMNS)
    if (winner := step.winner) and not step.is_open:
        times = winner.time_us, winner.default_time_us
        result = *vars(winner.problem.build).values(), *times, describe(winner.config), winner.shipped
    return describe(step.shape), job.device, step.is_open, *result


def _all_jobs(store: Store, state: JobState | None) -> Iterator[Sequence[object]]:
    before = None
    while batch := store.queue.jobs(before, 500, state):
        for job in batch:
            counts = len(job.shapes), job.progress.shapes_done, job.progress.trials
            yield (
                *(job.id, job.kernel, job.device, job.state, job.origin, job.priority, *counts),
                *(job.error or job.waiting, job.created_at, job.ended_at),
            )
        before = batch[-1].id
