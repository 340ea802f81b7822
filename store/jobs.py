"""The job queue."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from tiletune.core.device import Device, device_key
from tiletune.core.errors import NotFound
from tiletune.core.jobs import LEASE_SECONDS, MOST_ATTEMPTS, Job, JobState, Lease, Progress
from tiletune.core.records import new_id, now
from tiletune.core.values import Shape
from tiletune.store.models import JobRow
from tiletune.store.rows import digest, storable

_OPEN = (JobState.QUEUED, JobState.RUNNING)


def to_job(row: JobRow) -> Job:
    progress = Progress(row.shapes_done, row.trials)
    state = JobState(row.state)
    return Job(row.id, row.kernel, row.device, row.shapes, row.budget, state, progress, row.error, row.created_at)


def submit(session: Session, kernel: str, device: str, shapes: Sequence[Shape], budget: int | None) -> Job:
    request = digest(kernel, device_key(device), shapes, budget)
    row = session.scalar(select(JobRow).where(JobRow.request == request, JobRow.state.in_(_OPEN)))
    if row is None:
        row = JobRow(
            request=request,
            kernel=kernel,
            device=device,
            device_key=device_key(device),
            shapes=list(shapes),
            budget=budget,
            state=JobState.QUEUED,
            created_at=now(),
        )
        session.add(row)
        session.flush()
    return to_job(row)


def find(session: Session, job_id: int) -> JobRow:
    row = session.get(JobRow, job_id)
    if row is None:
        raise NotFound(f"there is no job {job_id}; GET /v1/jobs lists them")
    return row


def cancel(session: Session, job_id: int) -> Job:
    """A job that has ended stays as it is."""
    row = find(session, job_id)
    if row.state in _OPEN:
        row.state, row.ended_at = JobState.CANCELLED, now()
    return to_job(row)


def claim(session: Session, device: Device, kernels: Collection[str]) -> Lease | None:
    lapsed = update(JobRow).where(JobRow.state == JobState.RUNNING, JobRow.lease_ends_at < now())
    given_up = f"{MOST_ATTEMPTS} workers took this job, and each stopped answering"
    session.execute(
        lapsed.where(JobRow.attempts >= MOST_ATTEMPTS).values(state=JobState.FAILED, error=given_up, ended_at=now())
    )
    session.execute(lapsed.values(state=JobState.QUEUED))

    waiting = JobRow.state == JobState.QUEUED, JobRow.device_key == device.key, JobRow.kernel.in_(list(kernels))
    oldest = select(JobRow.id).where(*waiting).order_by(JobRow.id).limit(1).with_for_update(skip_locked=True)
    token = new_id()
    row = session.scalar(
        update(JobRow)
        .where(JobRow.id == oldest.scalar_subquery())
        .values(state=JobState.RUNNING, attempts=JobRow.attempts + 1, lease_token=token, **_renewal())
        .returning(JobRow)
    )
    return Lease(to_job(row), token) if row else None


def renew(session: Session, lease: Lease, progress: Progress) -> bool:
    return _change_held(session, lease, shapes_done=progress.shapes_done, trials=progress.trials, **_renewal())


def finish(session: Session, lease: Lease, progress: Progress, error: str | None) -> None:
    renew(session, lease, progress)
    state = JobState.DONE if error is None else JobState.FAILED
    _change_held(session, lease, state=state, error=storable(error), ended_at=now())


def release(session: Session, lease: Lease) -> None:
    _change_held(session, lease, state=JobState.QUEUED, attempts=JobRow.attempts - 1)


def _renewal() -> dict[str, Any]:
    return {"lease_ends_at": now() + timedelta(seconds=LEASE_SECONDS)}


def _change_held(session: Session, lease: Lease, **values: Any) -> bool:
    held = update(JobRow).filter_by(id=lease.job.id, lease_token=lease.token, state=JobState.RUNNING)
    return session.scalar(held.values(**values).returning(JobRow.id)) is not None
