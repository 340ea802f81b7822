"""Submits, follows and cancels jobs."""

from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from tiletune.api.paging import LARGEST_ID, Cursor, Limit, Page, page
from tiletune.api.state import Service
from tiletune.core.jobs import Job, JobState
from tiletune.core.values import Shape

router = APIRouter(prefix="/v1/jobs")

JobId = Annotated[int, Path(ge=0, le=LARGEST_ID)]


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    kernel: str
    device: str = Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")
    shapes: list[Shape] = Field(min_length=1, max_length=1000)
    budget: int | None = Field(None, ge=1, le=1_000_000, strict=True, description="Configs per shape")


@router.post("", status_code=201)
def submit(service: Service, request: JobRequest) -> Job:
    """An identical request that is still queued or running is returned instead of a second job."""
    return service.store.submit(request.kernel, request.device, request.shapes, request.budget)


@router.get("")
def list_jobs(service: Service, state: JobState | None = None, cursor: Cursor = None, limit: Limit = 100) -> Page[Job]:
    """Newest first."""
    return page(service.store.list_jobs(cursor, limit + 1, state), limit, lambda job: job.id)


@router.get("/{id}")
def read(service: Service, id: JobId) -> Job:
    return service.store.job(id)


@router.delete("/{id}")
def cancel(service: Service, id: JobId) -> Job:
    """The trials measured so far are kept. A job that has ended stays as it is."""
    return service.store.cancel(id)
