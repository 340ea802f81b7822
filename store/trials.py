"""Stores trials and finals, and reads back what the tuner needs of them."""

import itertools
import json
import math
from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from tiletune.core.errors import BadInput
from tiletune.core.lookup import distance
from tiletune.core.records import Finals, Problem, Run, Status, Trial, Winner
from tiletune.core.results import History
from tiletune.core.values import Config, canonical
from tiletune.store import faults, rows, winners
from tiletune.store.models import FinalsRow, ProblemRow, TrialRow, WinnerRow

HINTING_PROBLEMS = 3
HINTS_PER_PROBLEM = 4
# A hint costs one trial, so it may come from farther away than a served config.
HINTING_RATIO = 8


def add_trials(
    session: Session, problem: Problem, run: Run, trials: Sequence[Trial], finals_id: int | None = None
) -> None:
    for trial in trials:
        _check_samples(trial)
    problem_row, run_row = rows.problem_row(session, problem), rows.run_row(session, run)
    known = set(session.scalars(select(TrialRow.uid).where(TrialRow.uid.in_([trial.id for trial in trials]))))
    for trial in trials:
        if trial.id not in known:
            known.add(trial.id)
            session.add(rows.trial_row(trial, problem_row, run_row, finals_id))
            faults.note(session, problem_row, trial)
            if trial.status.is_fault:
                winners.withdraw(session, problem_row, trial.config)


def add_finals(session: Session, problem: Problem, run: Run, finals: Finals) -> Winner | None:
    problem_row = rows.problem_row(session, problem)
    row = session.scalar(select(FinalsRow).filter_by(uid=finals.id))
    if row is None:
        incumbent = None if finals.incumbent is None else canonical(finals.incumbent)
        row = FinalsRow(
            uid=finals.id,
            problem_id=problem_row.id,
            default_config=canonical(finals.default),
            incumbent_config=incumbent,
        )
        session.add(row)
        session.flush()
        add_trials(session, problem, run, finals.trials, row.id)
    winner = winners.crown(session, problem_row, row.id, finals)
    return rows.to_winner(winner) if winner else None


def history(session: Session, problem: Problem) -> History:
    slot = rows.slot_of(rows.stored_spec(session, problem.kernel), problem)
    this_problem = ProblemRow.slot == slot, ProblemRow.shape == canonical(problem.shape)
    in_order = select(TrialRow).join(ProblemRow).order_by(TrialRow.id)
    own = session.scalars(in_order.where(*this_problem)).all()
    finals = [
        Finals(
            tuple(rows.to_trial(trial) for trial in own if trial.finals_id == row.id),
            json.loads(row.default_config),
            json.loads(row.incumbent_config or "null"),
            row.uid,
        )
        for row in session.scalars(select(FinalsRow).join(ProblemRow).where(*this_problem).order_by(FinalsRow.id))
    ]
    holder = winners.reigning(session, slot)
    return History(
        trials=[rows.to_trial(trial) for trial in own if trial.finals_id is None],
        finals=finals,
        faults=faults.standing(session, slot),
        incumbent=json.loads(holder.config) if holder else None,
    )


def hints(session: Session, problem: Problem) -> list[Config]:
    spec = rows.stored_spec(session, problem.kernel)
    bucket, related = spec.bucket(problem.shape), []
    reigning = select(WinnerRow).join(ProblemRow).where(ProblemRow.kernel == spec.name, WinnerRow.retired_at.is_(None))
    for winner in session.scalars(reigning):
        other = rows.to_problem(winner.problem)
        same_device = problem.device.is_same_model(other.device)
        if other == problem or not (same_device or problem.device.is_similar(other.device)):
            continue
        try:
            gap = distance(spec, bucket, spec.bucket(spec.shape(other.shape)), HINTING_RATIO)
        except BadInput:
            continue
        if gap is not None:
            related.append(((gap, not same_device, -winner.id), winner))
    related.sort(key=lambda entry: entry[0])
    best = [[winner.config, *_fastest(session, winner.problem_id)] for _, winner in related[:HINTING_PROBLEMS]]
    taking_turns = itertools.chain.from_iterable(itertools.zip_longest(*best))
    return [json.loads(config) for config in dict.fromkeys(taking_turns) if config]


def _fastest(session: Session, problem_id: int) -> Sequence[str]:
    passed = select(TrialRow.config).filter_by(problem_id=problem_id, status=Status.OK.value).group_by(TrialRow.config)
    return session.scalars(passed.order_by(func.min(TrialRow.time_us)).limit(HINTS_PER_PROBLEM)).all()


def _check_samples(trial: Trial) -> None:
    if not all(0 < sample < math.inf for sample in trial.samples_us):
        raise BadInput(f"the trial of {trial.config} has a time that is not a positive number")
    if (trial.status is Status.OK) != bool(trial.samples_us):
        raise BadInput(f"the trial of {trial.config} must have samples if it is ok, and none otherwise")
