"""A task per shape of a job; workers, misses, pins and withdrawn runs; changed slots and counts of trials."""

import json
import uuid

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
STATUSES = ("ok", "wrong", "compile_error", "too_large", "crash", "timeout")


def upgrade() -> None:
    _upgrade_results()
    _upgrade_jobs()
    op.create_table(
        "workers",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("device_id", INTEGER, nullable=False),
        sa.Column("builds", sa.JSON(), nullable=False),
        sa.Column("specs", sa.JSON(), nullable=False),
        sa.Column("seen_at", sa.DateTime(), nullable=False),
        sa.Column("absent_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_workers_run_id")),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=op.f("fk_workers_device_id")),
        sa.PrimaryKeyConstraint("run_id", name=op.f("pk_workers")),
    )
    texts = ("key", "kernel", "device", "device_key", "triton", "source", "shape")
    op.create_table(
        "misses",
        *(sa.Column(name, sa.Text(), nullable=False) for name in texts),
        sa.Column("reports", INTEGER, nullable=False),
        sa.Column("reported_at", sa.DateTime(), nullable=False),
        sa.Column("job_id", INTEGER, nullable=True),
        sa.Column("past_jobs", INTEGER, nullable=False),
        sa.Column("not_before", sa.DateTime(), nullable=False),
        sa.Column("expired", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_misses_job_id")),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_misses")),
    )
    op.create_index(op.f("ix_misses_job_id"), "misses", ["job_id"])


def _upgrade_results() -> None:
    op.add_column("runs", sa.Column("host", sa.Text(), nullable=False, server_default=""))
    op.add_column("runs", sa.Column("withdrawn", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("trials", sa.Column("late", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("trials", sa.Column("overrules", sa.Boolean(), nullable=False, server_default=sa.true()))
    op.add_column("faults", sa.Column("excused_by", sa.Text(), nullable=True))
    op.add_column("faults", sa.Column("excused", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("revision", sa.Column("store_id", sa.Text(), nullable=False, server_default=""))
    op.execute(f"UPDATE revision SET store_id = '{uuid.uuid4().hex}'")
    op.add_column("winners", sa.Column("suspended", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("winners", sa.Column("run_id", sa.Text(), nullable=True))
    op.execute(
        "UPDATE winners SET run_id = (SELECT min(trials.run_id) FROM trials"
        " WHERE trials.problem_id = winners.problem_id AND trials.finals_id = winners.finals_id)"
    )
    with op.batch_alter_table("winners") as winners:
        winners.alter_column("run_id", existing_type=sa.Text(), nullable=False)
        winners.alter_column("finals_id", existing_type=INTEGER, nullable=True)
        winners.create_foreign_key(op.f("fk_winners_run_id"), "runs", ["run_id"], ["id"])
    op.create_index("ix_winners_slot", "winners", ["slot", "id"])
    op.create_table(
        "changes",
        sa.Column("slot", sa.Text(), nullable=False),
        sa.Column("revision", INTEGER, nullable=False),
        sa.PrimaryKeyConstraint("slot", name=op.f("pk_changes")),
    )
    op.create_index(op.f("ix_changes_revision"), "changes", ["revision"])
    tallies = op.create_table(
        "tallies",
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("trials", INTEGER, nullable=False),
        sa.PrimaryKeyConstraint("status", name=op.f("pk_tallies")),
    )
    counted = op.get_bind().exec_driver_sql("SELECT status, count(*) FROM trials GROUP BY status")
    counts = {status: count for status, count in counted}  # noqa: C416  A result has keys(), which misleads dict().
    op.bulk_insert(tallies, [{"status": status, "trials": counts.get(status, 0)} for status in STATUSES])


def _upgrade_jobs() -> None:
    with op.batch_alter_table("jobs") as batch:
        for name in ("attempts", "lease_token", "lease_ends_at"):
            batch.drop_column(name)
        batch.add_column(sa.Column("triton", sa.Text(), nullable=False, server_default=""))
        batch.add_column(sa.Column("source", sa.Text(), nullable=False, server_default=""))
        batch.add_column(sa.Column("priority", INTEGER, nullable=False, server_default="0"))
        batch.add_column(sa.Column("from_miss", sa.Boolean(), nullable=False, server_default=sa.false()))
        batch.add_column(sa.Column("reports", INTEGER, nullable=False, server_default="0"))
    tasks = op.create_table(
        "tasks",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("job_id", INTEGER, nullable=False),
        sa.Column("shape", sa.Text(), nullable=False),
        sa.Column("attempts", INTEGER, nullable=False),
        sa.Column("token", sa.Text(), nullable=True),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("lapses_at", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_tasks_job_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tasks")),
        sa.UniqueConstraint("token", name=op.f("uq_tasks_token")),
        sa.UniqueConstraint("worker", name=op.f("uq_tasks_worker")),
    )
    op.create_index(op.f("ix_tasks_job_id"), "tasks", ["job_id"])
    op.create_index(op.f("ix_tasks_lapses_at"), "tasks", ["lapses_at"])

    # Open jobs start over. Their stored trials are reused, so nothing is measured twice.
    jobs = sa.table("jobs", sa.column("id"), sa.column("state"), sa.column("shapes", sa.JSON), sa.column("shapes_done"))
    is_open = jobs.c.state.in_(("queued", "running"))
    op.execute(sa.update(jobs).where(is_open).values(state="queued", shapes_done=0))
    op.bulk_insert(
        tasks,
        [
            {"job_id": job_id, "shape": json.dumps(shape, sort_keys=True, separators=(",", ":")), "attempts": 0}
            for job_id, shapes in op.get_bind().execute(sa.select(jobs.c.id, jobs.c.shapes).where(is_open)).all()
            for shape in shapes
        ],
    )
