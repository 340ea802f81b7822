"""Configs that gave a wrong result or crashed, and have not passed since. Their bucket is never served them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from tiletune.core.records import Status
from tiletune.store import rows
from tiletune.store.models import FaultRow, ProblemRow


class Finding(NamedTuple):
    """What a trial says of its config."""

    config: str
    status: str
    check: str
    late: bool


def note(session: Session, problem: ProblemRow, findings: Iterable[Finding]) -> set[str]:
    """Returns the configs that were at fault. Of a late trial only a wrong result counts: its worker may be sick."""
    known = {row.config: row for row in session.scalars(select(FaultRow).filter_by(problem_id=problem.id))}
    before = {config: (row.status, row.check_hash) for config, row in known.items()}
    after, faulted = dict(before), set()
    for config, status, check, late in findings:
        if status == Status.WRONG or (status == Status.CRASH and not late):
            after[config] = status, check
            faulted.add(config)
        elif status == Status.OK and not late:
            after.pop(config, None)
    if after != before:
        for config in known.keys() - after.keys():
            session.delete(known[config])
        for config, (status, check) in after.items() - before.items():
            session.merge(FaultRow(problem_id=problem.id, config=config, status=status, check_hash=check))
        rows.raise_revision(session, problem.slot)
    return faulted


def standing(session: Session, slot: str) -> Sequence[FaultRow]:
    return session.scalars(select(FaultRow).join(ProblemRow).filter_by(slot=slot)).all()
