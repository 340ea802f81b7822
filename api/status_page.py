"""The front page: the latest winners and jobs."""

import heapq
from collections.abc import Iterable, Sequence
from html import escape

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse

from tiletune.api.state import Service
from tiletune.core.device import INTERPRETER
from tiletune.core.jobs import Job
from tiletune.core.records import Winner
from tiletune.core.values import describe

ROWS = 50

router = APIRouter()

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,"><title>tiletune</title>
<style>body {{ font: 15px system-ui; margin: 2rem }} th, td {{ text-align: left; padding: .2rem 1rem .2rem 0 }}</style>
<h1>tiletune</h1><p><a href="docs">HTTP API</a></p>
<h2>Latest winners</h2>{winners}<h2>Latest jobs</h2>{jobs}</html>"""


@router.get("/", include_in_schema=False)
async def front_page(service: Service) -> HTMLResponse:
    latest = heapq.nlargest(ROWS, (await service.current_view()).winners, key=lambda winner: winner.tuned_at)
    winners = _table(("kernel", "shape", "device", "default µs", "best µs", "config"), map(_winner_row, latest))
    newest = await run_in_threadpool(service.store.queue.jobs, None, ROWS)
    jobs = _table(("job", "kernel", "device", "state", "shapes", "note"), map(_job_row, newest))
    return HTMLResponse(
        _PAGE.format(
            winners=winners or "<p>None yet. Run <code>tiletune tune --suite starter</code>.</p>",
            jobs=jobs or "<p>None yet. Submit one with <code>tiletune jobs submit</code>.</p>",
        )
    )


def _winner_row(winner: Winner) -> Sequence[object]:
    problem = winner.problem
    device = "interpreter (not GPU timings)" if problem.device == INTERPRETER else problem.device.name
    default = "failed" if winner.default_time_us is None else f"{winner.default_time_us:,.2f}"
    return problem.kernel, describe(problem.shape), device, default, f"{winner.time_us:,.2f}", describe(winner.config)


def _job_row(job: Job) -> Sequence[object]:
    return (
        job.id,
        job.kernel,
        job.device,
        job.state,
        f"{job.progress.shapes_done} of {len(job.shapes)}",
        job.error or job.waiting or "",
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return body and f"<table>{line('th', header)}{body}</table>"
