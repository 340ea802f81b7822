"""Lists of devices, kernels, workers and trials."""

from datetime import datetime

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from tiletune.api.routes.paging import Cursor, Limit, Page, page, slice_page
from tiletune.api.state import Service
from tiletune.core import codec
from tiletune.core.devices import Device
from tiletune.core.jobs import WorkerStatus
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Build, Run, Status
from tiletune.core.values import Config, Shape
from tiletune.store.results.trials import StoredTrial

router = APIRouter(prefix="/v1")


class TrialItem(BaseModel):
    id: int
    kernel: str
    shape: Shape
    device: str
    build: Build
    config: Config
    status: Status
    time_us: float | None
    samples_us: list[float]
    method: str | None
    cache: str | None
    bytes: float | None
    flops: float | None
    shared_memory: int | None
    reason: str | None
    disturbed: str | None
    in_finals: bool
    late: bool
    withdrawn: bool
    run: Run
    created_at: datetime


@router.get("/devices")
async def devices(service: Service, cursor: Cursor = None, limit: Limit = 100) -> Page[Device]:
    return slice_page((await service.current_view()).devices, cursor, limit)


@router.get("/kernels")
async def kernels(service: Service, cursor: Cursor = None, limit: Limit = 100) -> Page[KernelSpec]:
    return slice_page((await service.current_view()).specs, cursor, limit)


@router.get("/workers")
def workers(service: Service, cursor: Cursor = None, limit: Limit = 100) -> Page[WorkerStatus]:
    """Those heard from within the length of a lease."""
    return slice_page(service.store.queue.workers(), cursor, limit)


@router.get("/trials")
async def trials(
    service: Service,
    kernel: str | None = None,
    device: str | None = None,
    status: Status | None = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Page[TrialItem]:
    """Oldest first."""
    if kernel is not None:
        kernel = (await service.current_view()).index.spec_called(kernel).name
    stored = await run_in_threadpool(service.store.list_trials, cursor or 0, limit + 1, kernel, device, status)
    return page([_item(each) for each in stored], limit, lambda item: item.id)


def _item(stored: StoredTrial) -> TrialItem:
    problem = stored.problem
    return TrialItem(
        **{**codec.fields_of(stored.trial), "id": stored.number},
        kernel=problem.kernel,
        shape=problem.shape,
        device=problem.device.name,
        build=problem.build,
        time_us=stored.trial.time_us,
        in_finals=stored.in_finals,
        late=stored.late,
        withdrawn=stored.withdrawn,
        run=stored.run,
        created_at=stored.created_at,
    )
