"""What an operator can overrule: pin a config, or withdraw a worker's results."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import delete, or_, select, update
from sqlalchemy.orm import Session, aliased

from tiletune.core.errors import BadInput, NotFound
from tiletune.core.overrides import Withdrawal
from tiletune.core.records import Status
from tiletune.core.values import Config, canonical, describe
from tiletune.store import faults, rows, winners
from tiletune.store.models import FaultRow, FinalsRow, ProblemRow, RunRow, TrialRow, WinnerRow
from tiletune.store.trials import trusted


def pin(session: Session, slot: str, config: Config) -> None:
    """Only a config that has passed its check in the bucket can be pinned."""
    text = canonical(config)
    if fault := next((fault for fault in faults.standing(session, slot) if fault.config == text), None):
        raise BadInput(
            f"{describe(config)} cannot be pinned: its trial on {fault.problem.shape} ended as {fault.status}"
        )
    passed = trusted(ProblemRow.slot == slot, TrialRow.status == Status.OK).order_by(None).order_by(TrialRow.id.desc())
    evidence = session.scalar(passed.where(TrialRow.config == text).limit(1))
    if evidence is None:
        raise BadInput(
            f"{describe(config)} cannot be pinned: no trial has checked it in this bucket, on this device "
            "and build; choose one of GET /v1/trials, or tune with a larger budget"
        )
    beside = passed.join(FinalsRow, FinalsRow.id == TrialRow.finals_id).where(FinalsRow.id == evidence.finals_id)
    default = session.scalar(beside.where(TrialRow.config == FinalsRow.default_config).limit(1))
    trials = rows.to_trial(evidence), rows.to_trial(default) if default else None
    row = winners.new_row(session, evidence.problem, evidence.run_id, *trials, finals_id=None)
    # Lookups that name no build follow the one tuned last, which a pin must not change.
    holder = winners.reigning(session, slot)
    row.tuned_at = holder.tuned_at if holder else evidence.created_at
    winners.seat(session, slot, row)


def unpin(session: Session, slot: str) -> None:
    if (holder := winners.reigning(session, slot)) is None or holder.finals_id is not None:
        raise NotFound("nothing is pinned for this bucket, device and build; GET /v1/pins lists the pins")
    winners.seat(session, slot, winners.successor(session, slot))


def set_withdrawn(session: Session, worker: str, withdrawn: bool) -> Withdrawal:
    """Leaves faults and winners as if the worker's runs had not happened, or had."""
    is_named = or_(RunRow.id == worker, RunRow.card == worker, RunRow.host == worker)
    if session.scalar(select(RunRow.id).where(is_named).limit(1)) is None:
        raise NotFound(f"no run has the id, card or host {worker!r}; `tiletune workers` and GET /v1/trials show them")
    flipped = update(RunRow).where(is_named, RunRow.withdrawn != withdrawn).values(withdrawn=withdrawn)
    runs = session.scalars(flipped.returning(RunRow.id)).all()
    slots = {
        *_recount_faults(session, runs),
        *session.scalars(select(WinnerRow.slot).where(WinnerRow.run_id.in_(runs))),
    }
    changed = 0
    for slot in slots:
        holder = winners.reigning(session, slot)
        heir = holder if holder is not None and _is_sound_pin(session, holder) else winners.successor(session, slot)
        if heir is not holder:
            winners.seat(session, slot, heir)
            changed += 1
    return Withdrawal(len(runs), changed)


def _recount_faults(session: Session, runs: Sequence[str]) -> set[str]:
    """Replays the trials of each config that these runs tried and that was ever at fault. Returns their slots."""
    failure = aliased(TrialRow)
    ever_failed = select(failure.problem_id, failure.config).where(failure.status.in_([Status.WRONG, Status.CRASH]))
    tried = select(TrialRow.problem_id, TrialRow.config).where(TrialRow.run_id.in_(runs))
    by_problem, slots = defaultdict(list), set()
    for problem_id, config in session.execute(tried.intersect(ever_failed)):
        by_problem[problem_id].append(config)
    for problem_id, configs in by_problem.items():
        problem = session.get_one(ProblemRow, problem_id)
        session.execute(delete(FaultRow).where(FaultRow.problem_id == problem_id, FaultRow.config.in_(configs)))
        trials = session.scalars(trusted(TrialRow.problem_id == problem_id, TrialRow.config.in_(configs))).all()
        faults.note(session, problem, [faults.Finding(t.config, t.status, t.check_hash, t.late) for t in trials])
        rows.raise_revision(session, problem.slot)
        slots.add(problem.slot)
    return slots


def _is_sound_pin(session: Session, winner: WinnerRow) -> bool:
    if winner.finals_id is not None or session.get_one(RunRow, winner.run_id).withdrawn:
        return False
    return all(fault.config != winner.config for fault in faults.standing(session, winner.slot))
