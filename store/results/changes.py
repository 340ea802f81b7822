"""Reads what lookups need: all of it, or what has changed since a revision."""

import functools
import json
import sys
from collections import defaultdict
from typing import Any

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from tiletune.core.lookup.view import Changes
from tiletune.core.records import SHIPPED_HOST, Build, CheckedAgainst, Fault, Problem, Status, Winner
from tiletune.store.db import rows
from tiletune.store.db.models import ChangeRow, DeviceRow, FaultRow, ProblemRow, RevisionRow, RunRow, WinnerRow
from tiletune.store.results import specs

_PROBLEM = (
    *(ProblemRow.slot, ProblemRow.kernel, ProblemRow.shape),
    *(ProblemRow.device_id, ProblemRow.triton, ProblemRow.source),
)
_WINNERS = select(
    *_PROBLEM,
    *(WinnerRow.config, WinnerRow.time_us, WinnerRow.default_time_us, WinnerRow.shared_memory),
    *(WinnerRow.tuned_at, WinnerRow.disturbed, WinnerRow.finals_id, WinnerRow.run_id, WinnerRow.checked_against),
).join_from(WinnerRow, ProblemRow)
_FAULTS = select(*_PROBLEM, FaultRow.config, FaultRow.status, FaultRow.check_hash).join_from(FaultRow, ProblemRow)
# So that winners share the strings.
_CHECKS: dict[str, CheckedAgainst] = {"reference": "reference", "default": "default"}


def revision(session: Session) -> int:
    return session.execute(select(RevisionRow.value)).scalar_one()


def since(session: Session, seen: int | None) -> Changes:
    current, store_id = session.execute(select(RevisionRow.value, RevisionRow.store_id)).one()
    devices = {row.id: rows.to_device(row) for row in session.scalars(select(DeviceRow).order_by(DeviceRow.id))}
    slots: dict[str, list[Winner | Fault]] = defaultdict(list)
    winners, faults = _WINNERS.where(WinnerRow.retired_at.is_(None)), _FAULTS.where(~FaultRow.excused)
    # A lower revision means a database that was restored from a backup.
    complete = seen is None or current < seen
    if not complete:
        changed = select(ChangeRow.slot).where(ChangeRow.revision > seen)
        slots.update((slot, []) for slot in session.scalars(changed))
        winners, faults = winners.where(WinnerRow.slot.in_(changed)), faults.where(ProblemRow.slot.in_(changed))
    shipped = set(session.scalars(select(RunRow.id).filter_by(host=SHIPPED_HOST)))
    # Equal shapes, configs and builds share one object, which halves the memory.
    values, build = functools.cache(_values), functools.cache(Build)

    def problem(row: Any) -> Problem:
        return Problem(sys.intern(row[1]), values(row[2]), devices[row[3]], build(row[4], row[5]))

    def stream(query: Select[*tuple[Any, ...]]) -> Any:
        return session.connection().execute(query, execution_options={"yield_per": 2000} if complete else {})

    for row in stream(winners):
        config, time_us, default_us, memory, tuned_at, disturbed, finals_id, run_id, check = row[len(_PROBLEM) :]
        facts = time_us, default_us, memory, tuned_at, disturbed, finals_id is None, run_id in shipped
        slots[row[0]].append(Winner(problem(row), values(config), *facts, _CHECKS[check]))
    for row in stream(faults):
        slots[row[0]].append(Fault(problem(row), values(row.config), Status(row.status), sys.intern(row.check_hash)))
    return Changes(store_id, current, list(specs.known(session).values()), list(devices.values()), slots, complete)


def _values(text: str) -> dict[str, Any]:
    return {sys.intern(name): value for name, value in json.loads(text).items()}
