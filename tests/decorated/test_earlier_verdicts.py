"""A database of release 0.1.0, whose checks passed a wrong config and barred right ones."""

import contextlib
import dataclasses

import pytest
from sqlalchemy import select

from tests.conftest import HAS_GPU
from tests.decorated import misjudged
from tests.release.saved import saved
from tiletune.backends.sharing import share_winners
from tiletune.client import refresh
from tiletune.store import Store
from tiletune.store.db import rows
from tiletune.store.db.models import ProblemRow, WinnerRow
from tiletune.store.results import specs


@pytest.fixture
def store(tmp_path):
    """As if it were written with the Triton that is installed now."""
    (path := tmp_path / "earlier.db").write_bytes(saved("misjudged.db"))
    opened, triton = Store(str(path)), misjudged.step.declaration.build.triton
    with contextlib.closing(opened.database):
        with opened.database.writing() as session:
            for row in session.scalars(select(ProblemRow)):
                problem = rows.to_problem(row)
                problem = dataclasses.replace(problem, build=dataclasses.replace(problem.build, triton=triton))
                row.triton, row.slot = triton, rows.slot_of(specs.registered(session, row.kernel), problem)
                session.scalars(select(WinnerRow).filter_by(problem_id=row.id)).one().slot = row.slot
        yield opened


@pytest.mark.skipif(HAS_GPU, reason="the results are the interpreter's")
def test_the_next_tuning_checks_its_passes_and_faults_again(tune_program, tuner, store):
    share_winners(store, tuner.machine.device)
    refresh()
    assert misjudged.main() == (False, 16)

    step, sums = tune_program(misjudged.main)
    assert (step.statuses, sums.statuses) == ({"ok": 1, "wrong": 1}, {"ok": 3})
    assert misjudged.main() == (True, 256)
    assert [each.measured for each in tune_program(misjudged.main)] == [0, 0]
