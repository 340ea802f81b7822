"""The only code that writes winners. Retired ones stay as history."""

import json

from sqlalchemy import select
from sqlalchemy.orm import Session

from tiletune.core.finals import passed_trial, pick_winner
from tiletune.core.records import Finals, now
from tiletune.core.values import Config, canonical
from tiletune.store import faults
from tiletune.store.models import ProblemRow, WinnerRow
from tiletune.store.rows import raise_revision


def reigning(session: Session, slot: str) -> WinnerRow | None:
    return session.scalar(select(WinnerRow).filter_by(slot=slot, retired_at=None))


def crown(session: Session, problem: ProblemRow, finals_id: int, finals: Finals) -> WinnerRow | None:
    picked, holder = pick_winner(finals), reigning(session, problem.slot)
    if picked is None:
        return None
    if holder is not None:
        if holder.finals_id == finals_id or _outlasts(holder, problem, finals):
            _mark_as_latest_build(session, holder)
            return holder
        holder.retired_at = now()
        session.flush()
    default = passed_trial(finals, finals.default)
    winner = WinnerRow(
        slot=problem.slot,
        problem=problem,
        finals_id=finals_id,
        config=canonical(picked.config),
        time_us=picked.time_us,
        default_time_us=default.time_us if default else None,
        shared_memory=picked.shared_memory or 0,
        disturbed=picked.disturbed,
        tuned_at=now(),
    )
    session.add(winner)
    faults.lift(session, problem.slot, picked.config)
    raise_revision(session)
    return winner


def withdraw(session: Session, problem: ProblemRow, config: Config) -> None:
    """Stops serving a config that was wrong or crashed in this bucket."""
    holder = reigning(session, problem.slot)
    if holder is not None and holder.config == canonical(config):
        holder.retired_at = now()
        raise_revision(session)


def _outlasts(holder: WinnerRow, problem: ProblemRow, finals: Finals) -> bool:
    """Finals on a busy card do not unseat a winner that was timed on a quiet one, and that passed them."""
    entry = passed_trial(finals, json.loads(holder.config))
    return holder.problem_id == problem.id and not holder.disturbed and entry is not None and bool(entry.disturbed)


def _mark_as_latest_build(session: Session, holder: WinnerRow) -> None:
    """After an edit is reverted, lookups that name no build must follow the build that was tuned last."""
    problem = holder.problem
    later = select(WinnerRow.id).join(ProblemRow).where(WinnerRow.tuned_at > holder.tuned_at)
    later = later.filter_by(kernel=problem.kernel, device_id=problem.device_id).where(
        ProblemRow.source != problem.source
    )
    if session.scalar(later.limit(1)) is not None:
        holder.tuned_at = now()
        raise_revision(session)
