"""Two devices or two builds on the shapes that both have tuned, regressions first."""

import heapq
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from tiletune.api.dashboard.formats import build_name
from tiletune.api.dashboard.rendering import Format, PageNumber, Window, table_file
from tiletune.api.dashboard.rendering import page as render
from tiletune.api.dashboard.winner_tables import NOTICEABLE, Current, Key, Pair, WinnerTable, WinnerTables, pairs
from tiletune.api.state import Service
from tiletune.core.devices import INTERPRETER, Device
from tiletune.core.records import Winner
from tiletune.core.values import describe

router = APIRouter()

MOST_BUILDS = 30
NEWEST, PREVIOUS = "", "previous"


class Side(NamedTuple):
    device: Device
    build: str
    """One of the words above, a Triton version, or a Triton version and a source hash."""

    def winners(self, winner_table: WinnerTable) -> Mapping[Key, Winner]:
        if self.build in (NEWEST, PREVIOUS):
            return winner_table.current if self.build == NEWEST else winner_table.previous
        return winner_table.of(b for b in winner_table.by_build if self.build in (b.triton, f"{b.triton} {b.source}"))


@router.get("/compare")
def compare(
    request: Request,
    service: Service,
    tables: Current,
    old: str = "",
    new: str = "",
    old_build: str = NEWEST,
    new_build: str = NEWEST,
    kernel: str = "",
    page: PageNumber = 1,
    format: Format = "html",
) -> Response:
    name = tables.spec(kernel).name if kernel else None
    if old or new:
        sides = [Side(tables.device(old or new), old_build), Side(tables.device(new or old), new_build)]
    else:
        sides = _natural_sides(tables.select(name))
    found = _pairs(tables, name, *sides) if sides else []
    if format == "csv":
        return _file(tables, sorted(found, key=_worst_first))
    window = Window(page, len(found))
    shown = heapq.nsmallest(window.stop, found, key=_worst_first)[window.start :]
    work = service.store.reports.work_of([winner.problem for pair in shown for winner in pair[1:]])
    return render(
        request,
        "compare.html",
        tables=tables,
        kernel=name,
        sides=sides,
        builds=_build_choices(tables.select(name), sides, name is not None),
        window=window,
        rows=list(zip(shown, work[::2], work[1::2], strict=True)),
        slower=sum(pair.ratio > NOTICEABLE for pair in found),
        faster=sum(pair.ratio < 1 / NOTICEABLE for pair in found),
        mean=math.exp(statistics.fmean(math.log(pair.ratio) for pair in found)) if found else None,
        noticeable=NOTICEABLE,
    )


def _worst_first(pair: Pair) -> tuple[object, ...]:
    return -pair.ratio, pair.new.time_us


def _natural_sides(tuned: Sequence[WinnerTable]) -> list[Side]:
    """A GPU's last change of build if there is one, else two GPUs."""
    for winner_table in tuned:
        if winner_table.device != INTERPRETER and winner_table.last_change:
            return [Side(winner_table.device, PREVIOUS), Side(winner_table.device, NEWEST)]
    devices = list(dict.fromkeys(each.device for each in tuned))
    gpus = [device for device in devices if device != INTERPRETER]
    if len(gpus) > 1:
        return [Side(device, NEWEST) for device in gpus[:2]]
    return [Side(devices[0], PREVIOUS), Side(devices[0], NEWEST)] if devices else []


def _pairs(tables: WinnerTables, kernel: str | None, old: Side, new: Side) -> list[Pair]:
    before = {each.spec.name: each for each in tables.select(kernel, old.device)}
    shared = (each for each in tables.select(kernel, new.device) if each.spec.name in before)
    return [pair for each in shared for pair in pairs(old.winners(before[each.spec.name]), new.winners(each))]


def _build_choices(tuned: Sequence[WinnerTable], sides: Sequence[Side], of_one_kernel: bool) -> dict[str, str]:
    """A source hash belongs to one kernel, so across kernels only Triton versions can be named."""
    builds = dict.fromkeys(build for each in tuned for build in each.by_build)
    named = {f"{b.triton} {b.source}": build_name(b) for b in builds} if of_one_kernel else {}
    named = dict(list(({build.triton: f"Triton {build.triton}" for build in builds} | named).items())[:MOST_BUILDS])
    choices = {NEWEST: "each shape's newest", PREVIOUS: "each shape's previous"} | named
    return choices | {side.build: side.build for side in sides if side.build not in choices}


def _file(tables: WinnerTables, found: Sequence[Pair]) -> Response:
    def side(winner: Winner) -> Sequence[object]:
        where = tables.label(winner.problem.device), *vars(winner.problem.build).values()
        return *where, winner.time_us, describe(winner.config), winner.shipped

    columns = "device", "triton", "source", "us", "config", "recorded_elsewhere"
    names = [f"{which}_{name}" for which in ("old", "new") for name in columns]
    rows = (
        (new.problem.kernel, describe(new.problem.shape), ratio, *side(old), *side(new)) for ratio, old, new in found
    )
    return table_file("comparison", ("kernel", "shape", "new_over_old", *names), rows)
