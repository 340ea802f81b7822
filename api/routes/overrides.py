"""The operator's routes: pins and withdrawals."""

from typing import Annotated

from fastapi import APIRouter, Body
from fastapi.concurrency import run_in_threadpool

from tiletune.api.routes.paging import Cursor, Limit, Page, slice_page
from tiletune.api.state import Service
from tiletune.core.lookup.index import Answer
from tiletune.core.overrides import Pin, Withdrawal
from tiletune.core.records import Winner

router = APIRouter(prefix="/v1")


@router.get("/pins")
async def pins(service: Service, cursor: Cursor = None, limit: Limit = 100) -> Page[Winner]:
    return slice_page((await service.current_view()).pins, cursor, limit)


@router.put("/pins")
async def pin(service: Service, pin: Pin) -> Answer:
    """Pins a config that a trial has checked in the shape's bucket, or with `config: null` ends the pin.

    The answer is what the shape is served from now on.
    """
    problem = pin.problem(await service.complete_view())
    await run_in_threadpool(service.store.set_pin, problem, pin.config)
    return (await service.complete_view()).answer_for(problem)


@router.put("/withdrawals")
async def withdraw(
    service: Service,
    worker: Annotated[str, Body(description="A run's id, a card or a host")],
    withdrawn: Annotated[bool, Body(strict=True, description="False restores the results")] = True,
) -> Withdrawal:
    """Winners and faults become what they would be without this worker's trials, which stay stored."""
    outcome = await run_in_threadpool(service.store.set_withdrawn, worker, withdrawn)
    await service.complete_view()
    return outcome
