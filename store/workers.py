"""The workers that are present, and what they can run."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from tiletune.core import limits
from tiletune.core.errors import Denied, NotFound
from tiletune.core.jobs import Offer, WorkerStatus
from tiletune.core.records import Build
from tiletune.store import rows, specs
from tiletune.store.database import clock
from tiletune.store.queue_models import TaskRow, WorkerRow

FORGOTTEN_AFTER = timedelta(days=1)


class Target(NamedTuple):
    """What a worker must have to take a job. The build is empty if any will do."""

    kernel: str
    device_key: str
    triton: str
    source: str


def enrol(session: Session, offer: Offer, seconds: float) -> None:
    limits.check_run(offer.run)
    limits.check_device(offer.device)
    limits.check_count("kernels", offer.specs, limits.MOST_KERNELS)
    builds = {spec.name: offer.builds[spec.name] for spec in offer.specs if spec.name in offer.builds}
    for build in builds.values():
        limits.check_build(build)
    for spec in offer.specs:
        specs.register(session, spec, keep_wider=True)
    session.execute(delete(WorkerRow).where(WorkerRow.absent_at < clock(session) - FORGOTTEN_AFTER))
    session.merge(
        WorkerRow(
            run_id=rows.run_row(session, offer.run).id,
            device_id=rows.device_row(session, offer.device).id,
            builds={kernel: [build.triton, build.source] for kernel, build in builds.items()},
            seen_at=clock(session),
            absent_at=clock(session) + timedelta(seconds=seconds),
        )
    )


def find(session: Session, worker: str) -> WorkerRow:
    limits.check_name("a worker's id", worker)
    if (row := session.get(WorkerRow, worker)) is None:
        raise NotFound(f"the worker {worker} is not enrolled; it must enrol first")
    if row.run.withdrawn:
        raise Denied("an operator has withdrawn this worker's results, so it gets no work until it is started again")
    return row


def hear(session: Session, worker: str | None, seconds: float) -> None:
    times = {"seen_at": clock(session), "absent_at": clock(session) + timedelta(seconds=seconds)}
    session.execute(update(WorkerRow).filter_by(run_id=worker).values(**times))


def targets(worker: WorkerRow) -> list[Target]:
    return [
        Target(kernel, worker.device.key, *build) for kernel, own in worker.builds.items() for build in (own, ("", ""))
    ]


def present(session: Session) -> Sequence[WorkerRow]:
    return session.scalars(select(WorkerRow).where(WorkerRow.absent_at > clock(session))).all()


def statuses(session: Session) -> list[WorkerStatus]:
    held = dict(session.execute(select(TaskRow.worker, TaskRow.job_id).where(TaskRow.token.is_not(None))).all())
    return [
        WorkerStatus(
            run=rows.to_run(row.run),
            device=row.device.name,
            builds={kernel: Build(*build) for kernel, build in row.builds.items()},
            job=held.get(row.run_id),
            withdrawn=row.run.withdrawn,
            seen_at=row.seen_at,
        )
        for row in sorted(present(session), key=lambda row: (row.run.host, row.run.card, row.run_id))
    ]


class Fleet:
    """The workers that can take jobs now."""

    def __init__(self, session: Session) -> None:
        able = [worker for worker in present(session) if not worker.run.withdrawn]
        self.targets = {target for worker in able for target in targets(worker)}
        self._devices = {worker.device.key: worker.device.name for worker in able}

    def obstacle(self, target: Target, device: str) -> str | None:
        """Why no worker can take a job, if none can."""
        if target in self.targets:
            return None
        if not self._devices:
            return f"no worker is running; start `tiletune worker` on a machine with the device {device}"
        if target.device_key not in self._devices:
            return f"no worker has the device {device}; the workers have {', '.join(sorted(self._devices.values()))}"
        builds = sorted(
            f"Triton {t.triton}, source {t.source}" for t in self.targets if t[:2] == target[:2] and t.triton
        )
        if not builds:
            return f"no worker on {device} has the kernel {target.kernel}; install it there, or name it with --kernels"
        return (
            f"no worker on {device} has {target.kernel} with Triton {target.triton}, source {target.source}; "
            f"they have {' and '.join(builds[:3])}"
        )
