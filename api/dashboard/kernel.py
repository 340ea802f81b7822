"""The list of kernels, and one kernel's times and rates along an axis."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from tiletune.api.dashboard import charts, rates
from tiletune.api.dashboard.charts import Point, Series
from tiletune.api.dashboard.formats import build_name, duration, speedup
from tiletune.api.dashboard.rates import Measure
from tiletune.api.dashboard.rendering import Format, PageNumber, Window, link, table_file
from tiletune.api.dashboard.rendering import page as render
from tiletune.api.dashboard.slices import Slicing, natural_axis
from tiletune.api.dashboard.winner_tables import Current, Key, WinnerTable, WinnerTables, total
from tiletune.api.state import Service
from tiletune.core.devices import INTERPRETER
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Winner
from tiletune.core.values import describe
from tiletune.store.reports import Reports, Work

router = APIRouter()

MOST_POINTS = 64
MOST_UNWON = 10

Order = Literal["shape", "speedup", "time", "tuned"]

_ORDERS: dict[Order, Callable[[tuple[Key, Winner]], Any]] = {
    "shape": lambda item: item[0],
    "speedup": lambda item: -(speedup(item[1]) or 0),
    "time": lambda item: -item[1].time_us,
    "tuned": lambda item: -item[1].tuned_at.timestamp(),
}


@router.get("/kernels")
def kernels(request: Request, tables: Current, page: PageNumber = 1, format: Format = "html") -> Response:
    specs, window = sorted(tables.specs.values(), key=lambda spec: spec.name), Window(page, len(tables.specs))
    on_gpus = [each for each in tables.select() if each.device != INTERPRETER]
    shown = specs if format == "csv" else specs[window.start : window.stop]
    rows = [(spec, total(each.gain for each in on_gpus if each.spec.name == spec.name)) for spec in shown]
    if format == "csv":
        lines = ((s.name, s.summary, " ".join(a.name for a in s.axes), g.winners, g.shipped, g.mean) for s, g in rows)
        header = "kernel", "summary", "axes", "gpu_winners", "recorded_elsewhere", "mean_speedup"
        return table_file("kernels", header, lines)
    return render(request, "kernels.html", rows=rows, window=window)


@router.get("/kernel")
def kernel(
    request: Request,
    service: Service,
    tables: Current,
    name: str,
    device: str = "",
    x: str = "",
    slice: str = "",
    measure: Measure | None = None,
    order: Order = "shape",
    page: PageNumber = 1,
    format: Format = "html",
) -> Response:
    spec, reports, only = tables.spec(name), service.store.reports, tables.device(device) if device else None
    name = spec.name
    tuned = tables.select(name, only)
    if format == "csv":
        return _file(spec, tuned, tables, reports)
    window = Window(page, sum(len(each.current) for each in tuned))
    winners = _ordered(tuned, order, window.stop)[window.start :]
    work = reports.work_of([winner.problem for winner in winners])
    measure = measure or _natural_measure(tuned, reports)
    axis = x or natural_axis(spec, tuned)
    return render(
        request,
        "kernel.html",
        tables=tables,
        spec=spec,
        devices=[each.device for each in tables.select(name)],
        only=only,
        gain=total(each.gain for each in tuned if each.device != INTERPRETER),
        plot=_plot(Slicing(spec, axis), slice, measure, tuned, tables, reports) if axis and tuned else None,
        measure=measure,
        has_rates=any(each.bytes or each.flops for each in work),
        units=rates.UNITS,
        order=order,
        window=window,
        rows=[(w, each.id, _rate(measure, each, w)) for w, each in zip(winners, work, strict=True)],
        unwon=reports.unwon(name, MOST_UNWON),
    )


def _natural_measure(tuned: Sequence[WinnerTable], reports: Reports) -> Measure:
    """That of the longest launch, so that it does not change with the table's order or page."""
    longest = _ordered(tuned[:1], "time", 1)
    return rates.natural_measure(reports.work_of([longest[0].problem])[0]) if longest else "bandwidth"


def _rate(measure: Measure, work: Work, winner: Winner) -> float | None:
    return None if winner.problem.device == INTERPRETER else rates.achieved(measure, work, winner.time_us)


def _ordered(tuned: Sequence[WinnerTable], order: Order, count: int) -> list[Winner]:
    """The GPUs' first."""
    winners: list[Winner] = []
    for is_interpreted in (False, True):
        items = [
            item for each in tuned if (each.device == INTERPRETER) == is_interpreted for item in each.current.items()
        ]
        try:
            first = heapq.nsmallest(count - len(winners), items, key=_ORDERS[order])
        except TypeError:  # An axis has both numbers and text, which then comes last.
            first = heapq.nsmallest(count - len(winners), items, key=lambda i: [(type(v) is str, v) for v in i[0]])
        winners += (winner for _, winner in first)
    return winners


def _plot(
    slicing: Slicing, asked: str, measure: Measure, tuned: Sequence[WinnerTable], tables: WinnerTables, reports: Reports
) -> dict[str, Any]:
    offered, chosen = slicing.fullest(tuned), slicing.parse(asked)
    if chosen is None or not any(slicing.points(each, chosen) for each in tuned):
        chosen = offered[0]
    found = {each.device: points for each in tuned if (points := slicing.points(each, chosen))}
    drawn = {
        device: points[:: -math.ceil(len(points) / MOST_POINTS)][::-1]
        for device, points in list(found.items())[: len(charts.COLOURS)]
    }
    works = iter(reports.work_of([winner.problem for points in drawn.values() for _, winner in points]))
    ceilings, times, achieved, unmeasured = rates.ceilings_of(list(drawn), tables, reports), [], [], []
    for device, points in drawn.items():
        label, timed, rated = tables.label(device), [], []
        for (x, winner), work in zip(points, works, strict=False):
            note = f"{label}, {slicing.x}={x}: {duration(winner.time_us)}, default {duration(winner.default_time_us)}"
            note += f" ({build_name(winner.problem.build)}{', recorded elsewhere' if winner.shipped else ''})"
            point = Point(x, winner.time_us, winner.default_time_us, link("shape", id=work.id), note)
            timed.append(point)
            tuned_rate, default_rate = (rates.achieved(measure, work, time) for time in (point.tuned, point.default))
            rated.append(point._replace(tuned=tuned_rate, default=default_rate))
        times.append(Series(f"{label} (not a GPU)" if device == INTERPRETER else label, timed))
        if device != INTERPRETER and any(point.tuned for point in rated):
            dtype = points[0][1].problem.shape.get("dtype")
            achieved.append(Series(label, rated, ceiling := ceilings[device].of(measure, dtype)))
            if ceiling is None and rates.has_yardstick(measure, dtype):
                unmeasured.append(device)
    return {
        "x": slicing.x,
        "chosen": slicing.text(chosen),
        "slices": {slicing.text(key): describe(slicing.others(key)) for key in dict.fromkeys([*offered, chosen])},
        "time": charts.lines(times, slicing.x, "µs", log_y=True),
        "rate": charts.lines(achieved, slicing.x, rates.UNITS[measure], log_y=False) if achieved else None,
        "unmeasured": unmeasured,
        "mixes_builds": any(len({winner.problem.build for _, winner in points}) > 1 for points in drawn.values()),
        "left_out": len(found) - len(drawn),
        "winners": [winner for points in drawn.values() for _, winner in points],
    }


def _file(spec: KernelSpec, tuned: Sequence[WinnerTable], tables: WinnerTables, reports: Reports) -> Response:
    winners = _ordered(tuned, "shape", sum(len(each.current) for each in tuned))
    rows = (
        (
            *(
                tables.label(w.problem.device),
                *vars(w.problem.build).values(),
                *spec.shape(w.problem.shape).values(),
            ),
            *(w.time_us, w.default_time_us, speedup(w), *(_rate(m, work, w) for m in rates.UNITS)),
            *(describe(w.config), w.pinned, w.shipped, w.disturbed, w.tuned_at, w.checked_against),
        )
        for w, work in zip(winners, reports.work_of([winner.problem for winner in winners]), strict=True)
    )
    figures = "time_us", "default_time_us", "speedup", "gb_s", "tflop_s"
    axes = (f"shape.{axis.name}" for axis in spec.axes)
    rest = "pinned", "recorded_elsewhere", "disturbed", "tuned_at", "checked_against"
    return table_file("winners", ("device", "triton", "source", *axes, *figures, "config", *rest), rows)
