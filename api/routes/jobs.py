"""Submits, follows and cancels jobs."""

from typing import Annotated

from fastapi import APIRouter, Path
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field

from tiletune.api.routes.paging import LARGEST_ID, Cursor, Limit, Page, page
from tiletune.api.state import Service
from tiletune.core import jobs, limits
from tiletune.core.jobs import Job, JobState
from tiletune.core.records import Build
from tiletune.core.values import LONGEST_TEXT, Shape

router = APIRouter(prefix="/v1/jobs")

JobId = Annotated[int, Path(ge=0, le=LARGEST_ID)]


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    kernel: str
    device: str = Field(min_length=1, max_length=LONGEST_TEXT)
    shapes: list[Shape] = Field(min_length=1, max_length=limits.MOST_SHAPES)
    budget: int | None = Field(None, ge=1, le=limits.LARGEST_BUDGET, strict=True, description="Configs per shape")
    priority: int = Field(
        0, ge=-limits.HIGHEST_PRIORITY, le=limits.HIGHEST_PRIORITY, strict=True, description="Higher goes first"
    )
    build: Build | None = Field(None, description="If given, only a worker with this build takes the job")


@router.post("", status_code=201)
def submit(service: Service, request: JobRequest) -> Job:
    """An identical request that is still queued or running is returned instead of a second job."""
    return service.store.queue.submit(jobs.JobRequest(**dict(request)))


@router.get("")
async def list_jobs(
    service: Service, state: JobState | None = None, cursor: Cursor = None, limit: Limit = 100
) -> Page[Job]:
    """Newest first."""
    newest = await run_in_threadpool(service.store.queue.jobs, cursor, limit + 1, state)
    await service.complete_view()  # Whoever sees a job done must then be served its winners.
    return page(newest, limit, lambda job: job.id)


@router.get("/{id}")
async def read(service: Service, id: JobId) -> Job:
    job = await run_in_threadpool(service.store.queue.job, id)
    await service.complete_view()
    return job


@router.delete("/{id}")
def cancel(service: Service, id: JobId) -> Job:
    """The trials measured so far are kept. A job that has ended stays as it is."""
    return service.store.queue.cancel(id)
