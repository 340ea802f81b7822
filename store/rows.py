"""Converts between rows and the vocabulary."""

import dataclasses
import hashlib
import json

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from tiletune.core import snapshot
from tiletune.core.device import Device
from tiletune.core.errors import unknown_kernel
from tiletune.core.records import Build, Fault, Problem, Run, Status, Trial, Winner, now
from tiletune.core.spec import KernelSpec
from tiletune.core.values import canonical
from tiletune.store.models import DeviceRow, FaultRow, KernelRow, ProblemRow, RevisionRow, RunRow, TrialRow, WinnerRow


def digest(*parts: object) -> str:
    return hashlib.sha256(canonical(parts).encode()).hexdigest()[:32]


def storable(text: str | None) -> str | None:
    """A crash log may hold NUL or broken Unicode, which databases refuse."""
    return text and text.replace("\0", "\\0").encode(errors="replace").decode()


def raise_revision(session: Session) -> None:
    session.execute(update(RevisionRow).values(value=RevisionRow.value + 1))


def stored_spec(session: Session, kernel: str) -> KernelSpec:
    row = session.get(KernelRow, kernel)
    if row is None:
        raise unknown_kernel(kernel, session.scalars(select(KernelRow.name)))
    return to_spec(row)


def device_row(session: Session, device: Device) -> DeviceRow:
    facts = {name: value for name, value in dataclasses.asdict(device).items() if name != "name"}
    row = session.scalar(select(DeviceRow).filter_by(key=device.key, **facts))
    if row is None:
        session.add(row := DeviceRow(key=device.key, name=device.name, **facts))
        session.flush()
        raise_revision(session)
    return row


def problem_row(session: Session, problem: Problem) -> ProblemRow:
    identity = {
        "kernel": problem.kernel,
        "device_id": device_row(session, problem.device).id,
        "triton": problem.build.triton,
        "source": problem.build.source,
    }
    row = session.scalar(select(ProblemRow).filter_by(**identity, shape=canonical(problem.shape)))
    if row is None:
        slot = slot_of(stored_spec(session, problem.kernel), problem)
        session.add(row := ProblemRow(**identity, shape=canonical(problem.shape), slot=slot))
        session.flush()
    return row


def slot_of(spec: KernelSpec, problem: Problem) -> str:
    device = (problem.device.key, *dataclasses.astuple(problem.device)[1:])
    return digest(problem.kernel, device, dataclasses.astuple(problem.build), spec.bucket(problem.shape))


def run_row(session: Session, run: Run) -> RunRow:
    return session.get(RunRow, run.id) or session.merge(RunRow(**dataclasses.asdict(run)))


def trial_row(trial: Trial, problem: ProblemRow, run: RunRow, finals_id: int | None) -> TrialRow:
    return TrialRow(
        uid=trial.id,
        problem=problem,
        run=run,
        finals_id=finals_id,
        config=canonical(trial.config),
        status=trial.status.value,
        time_us=trial.time_us,
        samples_us=list(trial.samples_us),
        method=trial.method,
        cache=trial.cache,
        bytes=trial.bytes,
        flops=trial.flops,
        shared_memory=trial.shared_memory,
        reason=storable(trial.reason),
        disturbed=trial.disturbed,
        check_hash=trial.check,
        created_at=now(),
    )


def to_spec(row: KernelRow) -> KernelSpec:
    return snapshot.spec_from_json(json.loads(row.spec))


def to_device(row: DeviceRow) -> Device:
    return Device(row.name, row.arch, row.multiprocessors, row.shared_memory, row.l2_bytes)


def to_problem(row: ProblemRow) -> Problem:
    return Problem(row.kernel, json.loads(row.shape), to_device(row.device), Build(row.triton, row.source))


def to_run(row: RunRow) -> Run:
    return Run(row.card, row.driver, row.torch, row.cuda, row.id)


def to_trial(row: TrialRow) -> Trial:
    return Trial(
        config=json.loads(row.config),
        status=Status(row.status),
        samples_us=tuple(row.samples_us),
        method=row.method,
        cache=row.cache,
        bytes=row.bytes,
        flops=row.flops,
        shared_memory=row.shared_memory,
        reason=row.reason,
        disturbed=row.disturbed,
        check=row.check_hash,
        id=row.uid,
    )


def to_fault(row: FaultRow) -> Fault:
    return Fault(to_problem(row.problem), json.loads(row.config), Status(row.status), row.check_hash)


def to_winner(row: WinnerRow) -> Winner:
    return Winner(
        problem=to_problem(row.problem),
        config=json.loads(row.config),
        time_us=row.time_us,
        default_time_us=row.default_time_us,
        shared_memory=row.shared_memory,
        tuned_at=row.tuned_at,
        disturbed=row.disturbed,
    )
