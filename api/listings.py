"""Lists of devices, kernels and trials."""

import dataclasses
from datetime import datetime

from fastapi import APIRouter
from pydantic import BaseModel

from tiletune.api.paging import Cursor, Limit, Page, page, slice_page
from tiletune.api.state import Service
from tiletune.core.device import Device
from tiletune.core.errors import unknown_kernel
from tiletune.core.records import Build, Run, Status
from tiletune.core.spec import KernelSpec
from tiletune.core.values import Config, Shape
from tiletune.store.store import StoredTrial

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
    run: Run
    created_at: datetime


@router.get("/devices")
def devices(service: Service, cursor: Cursor = None, limit: Limit = 100) -> Page[Device]:
    return slice_page(service.view().devices, cursor, limit)


@router.get("/kernels")
def kernels(service: Service, cursor: Cursor = None, limit: Limit = 100) -> Page[KernelSpec]:
    return slice_page(service.view().specs, cursor, limit)


@router.get("/trials")
def trials(
    service: Service,
    kernel: str | None = None,
    device: str | None = None,
    status: Status | None = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Page[TrialItem]:
    """Oldest first."""
    if kernel is not None and kernel not in (known := service.store.specs()):
        raise unknown_kernel(kernel, known)
    stored = service.store.list_trials(cursor or 0, limit + 1, kernel, device, status)
    return page([_item(each) for each in stored], limit, lambda item: item.id)


def _item(stored: StoredTrial) -> TrialItem:
    problem = stored.problem
    return TrialItem(
        **{**dataclasses.asdict(stored.trial), "id": stored.number},
        kernel=problem.kernel,
        shape=problem.shape,
        device=problem.device.name,
        build=problem.build,
        time_us=stored.trial.time_us,
        in_finals=stored.in_finals,
        run=stored.run,
        created_at=stored.created_at,
    )
