"""What `tiletune jobs` prints."""

import dataclasses
import time
from collections.abc import Iterable

import typer

from tiletune.cli.output import print_fields, print_json, print_table, say
from tiletune.core.backend import Backend
from tiletune.core.errors import Unavailable
from tiletune.core.jobs import Job, JobState
from tiletune.core.values import describe

POLL_SECONDS = 0.5


def print_jobs(jobs: Iterable[Job]) -> None:
    print_table(
        ("job", "state", "kernel", "device", "priority", "done", "trials", "shapes", "note"), map(_row, jobs), notes=2
    )


def show_job(backend: Backend, job: Job, wait: bool, as_json: bool) -> None:
    """With `wait`, it first follows the job to its end, and exits with 1 unless it is done."""
    job = _follow(backend, job) if wait else job
    if as_json:
        print_json(job)
    else:
        print_jobs([dataclasses.replace(job, error=None, waiting=None)])
        print_fields((name, text) for name, text in (("waiting", job.waiting), ("error", job.error)) if text)
    if wait and job.state != JobState.DONE:
        raise typer.Exit(1)


def _follow(backend: Backend, job: Job) -> Job:
    told = None
    while job.state in (JobState.QUEUED, JobState.RUNNING):
        if (news := f"job {job.id}: {job.state}, {_shapes_done(job)} shapes. {job.waiting or ''}") != told:
            say((told := news).strip())
        time.sleep(POLL_SECONDS)
        try:
            job = backend.job(job.id)
        except Unavailable as error:
            job = dataclasses.replace(job, waiting=str(error))
    return job


def _row(job: Job) -> tuple[str, ...]:
    shapes = describe(job.shapes[0]) + (", …" if job.shapes[1:] else "")
    origin = f"misses reported: {job.reports}" if job.origin == "miss" else ""
    note = (job.waiting or job.error or "").partition("\n")[0][:200] or origin
    progress = _shapes_done(job), str(job.progress.trials)
    return str(job.id), job.state, job.kernel, job.device, str(job.priority), *progress, shapes, note


def _shapes_done(job: Job) -> str:
    return f"{job.progress.shapes_done}/{len(job.shapes)}"
