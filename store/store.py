"""The store's operations, a transaction each. It implements `core.results.Results`."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import joinedload

from tiletune.core import snapshot
from tiletune.core.device import Device, device_key
from tiletune.core.errors import unknown_kernel
from tiletune.core.jobs import Job, JobState, Lease, Progress
from tiletune.core.records import Finals, Problem, Run, Status, Trial, Winner
from tiletune.core.results import History
from tiletune.core.spec import KernelSpec
from tiletune.core.values import Config, canonical
from tiletune.core.view import View
from tiletune.store import faults, jobs, rows, trials
from tiletune.store.database import Database
from tiletune.store.models import DeviceRow, JobRow, KernelRow, ProblemRow, RevisionRow, TrialRow, WinnerRow


class StoredTrial(NamedTuple):
    number: int
    problem: Problem
    run: Run
    trial: Trial
    in_finals: bool
    created_at: datetime


class Store:
    def __init__(self, location: str | None = None) -> None:
        self.database = Database(location)

    def register(self, device: Device, specs: Sequence[KernelSpec]) -> None:
        with self.database.writing() as session:
            rows.device_row(session, device)
            for spec in specs:
                row = session.merge(KernelRow(name=spec.name, spec=canonical(dataclasses.asdict(spec))))
                if row in session.new or session.is_modified(row):
                    rows.raise_revision(session)

    def history(self, problem: Problem) -> History:
        with self.database.reading() as session:
            return trials.history(session, problem)

    def hints(self, problem: Problem) -> Sequence[Config]:
        with self.database.reading() as session:
            return trials.hints(session, problem)

    def add_trials(self, problem: Problem, run: Run, new_trials: Sequence[Trial], /) -> None:
        with self.database.writing() as session:
            trials.add_trials(session, problem, run, new_trials)

    def add_finals(self, problem: Problem, run: Run, finals: Finals) -> Winner | None:
        with self.database.writing() as session:
            return trials.add_finals(session, problem, run, finals)

    def list_trials(
        self, after: int, limit: int, kernel: str | None = None, device: str | None = None, status: Status | None = None
    ) -> list[StoredTrial]:
        query = select(TrialRow).join(ProblemRow).join(DeviceRow).where(TrialRow.id > after)
        wanted = (ProblemRow.kernel, kernel), (DeviceRow.key, device and device_key(device)), (TrialRow.status, status)
        query = query.where(*(column == value for column, value in wanted if value is not None))
        query = query.options(joinedload(TrialRow.problem), joinedload(TrialRow.run)).order_by(TrialRow.id).limit(limit)
        with self.database.reading() as session:
            return [
                StoredTrial(
                    *(row.id, rows.to_problem(row.problem), rows.to_run(row.run), rows.to_trial(row)),
                    in_finals=row.finals_id is not None,
                    created_at=row.created_at,
                )
                for row in session.scalars(query)
            ]

    def revision(self) -> int:
        """Changes whenever `view` would."""
        with self.database.reading() as session:
            return session.execute(select(RevisionRow.value)).scalar_one()

    def specs(self) -> dict[str, KernelSpec]:
        """The built-in kernels are known before any worker has registered them."""
        with self.database.reading() as session:
            stored = [rows.to_spec(row) for row in session.scalars(select(KernelRow))]
        return {spec.name: spec for spec in [*snapshot.shipped().kernels, *stored]}

    def view(self) -> View:
        with self.database.reading() as session:
            devices = [rows.to_device(row) for row in session.scalars(select(DeviceRow).order_by(DeviceRow.id))]
            winners = [rows.to_winner(row) for row in session.scalars(select(WinnerRow).filter_by(retired_at=None))]
            barred = faults.standing(session)
        return View(list(self.specs().values()), devices, winners, barred)

    def submit(self, kernel: str, device: str, shapes: Sequence[Mapping[str, object]], budget: int | None) -> Job:
        """An identical request that is still open is returned instead of a second job."""
        specs = self.specs()
        if kernel not in specs:
            raise unknown_kernel(kernel, specs)
        distinct = {canonical(shape): shape for shape in map(specs[kernel].shape, shapes)}
        with self.database.writing() as session:
            return jobs.submit(session, kernel, device, list(distinct.values()), budget)

    def job(self, job_id: int) -> Job:
        with self.database.reading() as session:
            return jobs.to_job(jobs.find(session, job_id))

    def list_jobs(self, before: int | None, limit: int, state: JobState | None = None) -> list[Job]:
        """Newest first."""
        query = select(JobRow).order_by(JobRow.id.desc()).limit(limit)
        query = query if before is None else query.where(JobRow.id < before)
        with self.database.reading() as session:
            return [jobs.to_job(row) for row in session.scalars(query.filter_by(state=state) if state else query)]

    def cancel(self, job_id: int) -> Job:
        with self.database.writing() as session:
            return jobs.cancel(session, job_id)

    def claim(self, device: Device, kernels: Collection[str]) -> Lease | None:
        with self.database.writing() as session:
            return jobs.claim(session, device, kernels)

    def renew(self, lease: Lease, progress: Progress) -> bool:
        with self.database.writing() as session:
            return jobs.renew(session, lease, progress)

    def finish(self, lease: Lease, progress: Progress, error: str | None) -> None:
        with self.database.writing() as session:
            jobs.finish(session, lease, progress, error)

    def release(self, lease: Lease) -> None:
        with self.database.writing() as session:
            jobs.release(session, lease)
