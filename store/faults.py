"""Configs that gave a wrong result or crashed, and have not passed since. Their bucket is never served them."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from tiletune.core.records import Fault, Status, Trial
from tiletune.core.values import Config, canonical
from tiletune.store import rows
from tiletune.store.models import FaultRow, ProblemRow


def note(session: Session, problem: ProblemRow, trial: Trial) -> None:
    known = session.get(FaultRow, (problem.id, canonical(trial.config)))
    if trial.status.is_fault:
        session.merge(
            FaultRow(
                problem_id=problem.id, config=canonical(trial.config), status=trial.status.value, check_hash=trial.check
            )
        )
    elif known is not None and trial.status is Status.OK:
        session.delete(known)
    else:
        return
    rows.raise_revision(session)


def lift(session: Session, slot: str, config: Config) -> None:
    """For a new winner: what the bucket still holds against it was judged by an outdated check."""
    problems = select(ProblemRow.id).filter_by(slot=slot)
    session.execute(delete(FaultRow).where(FaultRow.problem_id.in_(problems), FaultRow.config == canonical(config)))


def standing(session: Session, slot: str | None = None) -> list[Fault]:
    query = select(FaultRow).join(ProblemRow)
    return [rows.to_fault(row) for row in session.scalars(query if slot is None else query.filter_by(slot=slot))]
