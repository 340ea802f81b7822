"""What the dashboard reads. Every list has a limit, and no query reads more than one problem's trials."""

import itertools
import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ScalarSelect, func, select
from sqlalchemy.orm import Session, joinedload

from tiletune.core.devices import Device, device_key
from tiletune.core.errors import NotFound
from tiletune.core.jobs import Job
from tiletune.core.records import SHIPPED_HOST, Build, Finals, Problem, Run, Status, Winner
from tiletune.core.values import Config, Shape, canonical
from tiletune.store.db import rows
from tiletune.store.db.database import Database
from tiletune.store.db.models import DeviceRow, FinalsRow, ProblemRow, RunRow, TrialRow, WinnerRow
from tiletune.store.db.queue_models import JobRow, MissRow, TaskRow
from tiletune.store.results import faults
from tiletune.store.results.trials import StoredTrial, stored_trial

_SHAPES_PER_STATEMENT = 500


class Work(NamedTuple):
    """A problem's number, and what one launch of it does."""

    id: int
    bytes: float | None
    flops: float | None


class PastWinner(NamedTuple):
    winner: Winner
    problem_id: int
    run: Run
    is_served: bool
    is_withdrawn: bool
    is_faulty: bool


class Record(NamedTuple):
    """A problem's standing."""

    problem: Problem
    work: Work
    past_winners: list[PastWinner]
    """Of its bucket, newest first."""
    own: PastWinner | None
    """The served winner if it is this problem's, else the last that was."""
    finals: Finals | None
    """Those that chose `own`."""
    statuses: dict[str, int]
    fastest: list[tuple[Config, float]]
    """Each config's best time in runs that are not withdrawn, fastest first."""
    has_shipped_trials: bool


class Missed(NamedTuple):
    kernel: str
    device: str
    shape: Shape
    build: Build | None
    reports: int
    reported_at: datetime
    job: int | None


class Step(NamedTuple):
    """One shape of a job."""

    shape: Shape
    is_open: bool
    host: str | None
    """Of the worker that holds it."""
    problem_id: int | None
    winner: Winner | None


class Reports:
    def __init__(self, database: Database) -> None:
        self._database = database

    def work_of(self, problems: Sequence[Problem]) -> list[Work]:
        shapes, found = [canonical(problem.shape) for problem in problems], {}
        groups: dict[tuple[str, Device, Build], set[str]] = defaultdict(set)
        for problem, shape in zip(problems, shapes, strict=True):
            groups[problem.kernel, problem.device, problem.build].add(shape)
        with self._database.reading() as session:
            ids = {rows.to_device(row): row.id for row in session.scalars(select(DeviceRow))}
            for (kernel, device, build), wanted in groups.items():
                where = {"kernel": kernel, "device_id": ids.get(device), "triton": build.triton, "source": build.source}
                rest = iter(wanted)
                while some := list(itertools.islice(rest, _SHAPES_PER_STATEMENT)):
                    for shape, *work in session.execute(_WORK.filter_by(**where).where(ProblemRow.shape.in_(some))):
                        found[kernel, device, build, shape] = Work(*work)
        # A database that was restored meanwhile may lack one.
        keys = ((each.kernel, each.device, each.build, shape) for each, shape in zip(problems, shapes, strict=True))
        return [found.get(key) or Work(0, None, None) for key in keys]

    def record(self, problem_id: int, most_winners: int, most_configs: int) -> Record:
        with self._database.reading() as session:
            if (row := session.get(ProblemRow, problem_id)) is None:
                raise NotFound(f"there is no shape {problem_id}; each kernel's page lists its shapes")
            own = TrialRow.problem_id == problem_id
            history = select(WinnerRow).filter_by(slot=row.slot).options(joinedload(WinnerRow.run))
            served_first = WinnerRow.retired_at.is_not(None), WinnerRow.id.desc()
            last = session.scalar(history.filter_by(problem_id=problem_id).order_by(*served_first).limit(1))
            finals = None
            if last is not None and last.finals_id is not None:
                finalists = select(TrialRow).where(own, TrialRow.finals_id == last.finals_id)
                finals = rows.to_finals(session.get_one(FinalsRow, last.finals_id), session.scalars(finalists))
            best = select(TrialRow.config, func.min(TrialRow.time_us).label("best")).join(RunRow)
            best = best.where(own, TrialRow.status == Status.OK, ~RunRow.withdrawn).group_by(TrialRow.config)
            counts = select(TrialRow.status, func.count()).where(own).group_by(TrialRow.status)
            shipped = select(TrialRow.id).join(RunRow).where(own, RunRow.host == SHIPPED_HOST, ~RunRow.withdrawn)
            barred = {fault.config for fault in faults.standing(session, row.slot)}
            past_winners = session.scalars(history.order_by(*served_first).limit(most_winners)).all()
            return Record(
                has_shipped_trials=session.scalar(shipped.limit(1)) is not None,
                problem=rows.to_problem(row),
                work=Work(*session.execute(_WORK.where(ProblemRow.id == problem_id)).one()[1:]),
                past_winners=[_past_winner(each, barred) for each in past_winners],
                own=_past_winner(last, barred) if last else None,
                finals=finals if finals and finals.trials else None,
                statuses=dict(session.execute(counts).all()),
                fastest=[
                    (json.loads(text), us or 0)
                    for text, us in session.execute(best.order_by("best").limit(most_configs))
                ],
            )

    def trials(self, problem_id: int, passed: bool, start: int, limit: int) -> list[StoredTrial]:
        """Those that passed, fastest first, or the others, wrong results first."""
        order = (TrialRow.time_us,) if passed else (TrialRow.status != Status.WRONG, TrialRow.status)
        ids = select(TrialRow.id).filter_by(problem_id=problem_id).where((TrialRow.status == Status.OK) == passed)
        query = select(TrialRow).where(TrialRow.id.in_(ids.order_by(*order, TrialRow.id).offset(start).limit(limit)))
        with self._database.reading() as session:
            return list(map(stored_trial, session.scalars(query.order_by(*order, TrialRow.id))))

    def unwon(self, kernel: str, limit: int) -> list[tuple[int, Problem]]:
        """Problems whose bucket is served nothing: they failed, were withdrawn, or are being tuned. Newest first."""
        served = select(WinnerRow.id).where(WinnerRow.slot == ProblemRow.slot, WinnerRow.retired_at.is_(None)).exists()
        query = select(ProblemRow).filter_by(kernel=kernel).where(~served).order_by(ProblemRow.id.desc()).limit(limit)
        with self._database.reading() as session:
            return [(row.id, rows.to_problem(row)) for row in session.scalars(query)]

    def most_missed(self, limit: int) -> list[Missed]:
        """A bucket that has a job is listed with that job's shape, so that asking for it raises the job."""
        query = select(MissRow, JobRow.shapes).outerjoin(JobRow, JobRow.id == MissRow.job_id)
        query = query.where(MissRow.reports > 0).order_by(MissRow.reports.desc(), MissRow.key).limit(limit)
        with self._database.reading() as session:
            return [
                Missed(
                    *(row.kernel, row.device, json.loads(canonical(shapes[0]) if shapes else row.shape)),
                    Build(row.triton, row.source) if row.triton else None,
                    *(row.reports, row.reported_at, row.job_id),
                )
                for row, shapes in session.execute(query)
            ]

    def steps(self, job: Job, shapes: Sequence[Shape]) -> list[Step]:
        """A shape's result as the job left it: of the job's build, or else of the build that was tuned last."""
        texts = [canonical(shape) for shape in shapes]
        tasks = select(TaskRow.shape, TaskRow.token, RunRow.host).outerjoin(RunRow, RunRow.id == TaskRow.worker)
        tasks = tasks.where(TaskRow.job_id == job.id, TaskRow.shape.in_(texts))
        with self._database.reading() as session:
            held = {shape: token and (host or "a worker") for shape, token, host in session.execute(tasks)}
            results = _results(session, job, texts)
        return [
            Step(shape, text in held, held.get(text), *results.get(text, (None, None)))
            for shape, text in zip(shapes, texts, strict=True)
        ]


def _of_any_trial(column: Any) -> ScalarSelect[Any]:
    return select(column).where(TrialRow.problem_id == ProblemRow.id).limit(1).scalar_subquery()


_WORK = select(ProblemRow.shape, ProblemRow.id, _of_any_trial(TrialRow.bytes), _of_any_trial(TrialRow.flops))
# A later run that confirms a winner may move its `tuned_at` on, but not the time of its finals.
_ITS_FINALS = TrialRow.problem_id == WinnerRow.problem_id, TrialRow.finals_id == WinnerRow.finals_id
_WON_AT = func.coalesce(select(TrialRow.created_at).where(*_ITS_FINALS).limit(1).scalar_subquery(), WinnerRow.tuned_at)


def _past_winner(row: WinnerRow, barred: Collection[str]) -> PastWinner:
    standing = row.retired_at is None, row.run.withdrawn, row.config in barred
    return PastWinner(rows.to_winner(row), row.problem_id, rows.to_run(row.run), *standing)


def _results(session: Session, job: Job, shapes: Sequence[str]) -> dict[str, tuple[int, Winner | None]]:
    query = select(ProblemRow).filter_by(kernel=job.kernel, **(vars(job.build) if job.build else {}))
    devices = select(DeviceRow.id).filter_by(key=device_key(job.device))
    problems = session.scalars(query.where(ProblemRow.device_id.in_(devices), ProblemRow.shape.in_(shapes))).all()
    won = select(WinnerRow).join(RunRow).where(~RunRow.withdrawn, WinnerRow.finals_id.is_not(None))
    won = won.where(WinnerRow.slot.in_({row.slot for row in problems})).order_by(WinnerRow.id)
    rivals = [row.id for row in problems] if len(problems) > len({row.shape for row in problems}) else []
    last = select(TrialRow.problem_id, func.max(TrialRow.created_at)).group_by(TrialRow.problem_id)
    if job.ended_at:
        won, last = won.where(job.ended_at >= _WON_AT), last.where(TrialRow.created_at <= job.ended_at)
    winners = {row.problem_id: rows.to_winner(row) for row in session.scalars(won)}
    tuned_at = dict(session.execute(last.where(TrialRow.problem_id.in_(rivals))).all())
    ordered = sorted(problems, key=lambda row: (row.id in tuned_at, tuned_at.get(row.id)))
    return {row.shape: (row.id, winners.get(row.id)) for row in ordered}
