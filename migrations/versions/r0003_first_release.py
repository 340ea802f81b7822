"""The schema of the first release. Its id is 0003 because released databases hold that id."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = None

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
STATUSES = ("ok", "wrong", "compile_error", "too_large", "crash", "timeout")


def upgrade() -> None:
    _create_problems()
    _create_results()
    _create_counters()
    _create_queue()


def _create_problems() -> None:
    op.create_table(
        "devices",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("arch", sa.Text(), nullable=False),
        sa.Column("multiprocessors", INTEGER, nullable=False),
        sa.Column("shared_memory", INTEGER, nullable=False),
        sa.Column("l2_bytes", INTEGER, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_devices")),
        sa.UniqueConstraint("key", "arch", "multiprocessors", "shared_memory", "l2_bytes", name=op.f("uq_devices_key")),
    )
    op.create_table(
        "kernels",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("spec", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_kernels")),
    )
    op.create_table(
        "problems",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("device_id", INTEGER, nullable=False),
        sa.Column("triton", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("shape", sa.Text(), nullable=False),
        sa.Column("slot", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=op.f("fk_problems_device_id")),
        sa.ForeignKeyConstraint(["kernel"], ["kernels.name"], name=op.f("fk_problems_kernel")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_problems")),
        sa.UniqueConstraint("kernel", "device_id", "triton", "source", "shape", name=op.f("uq_problems_kernel")),
    )
    op.create_index(op.f("ix_problems_slot"), "problems", ["slot"])


def _create_results() -> None:
    op.create_table(
        "runs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("card", sa.Text(), nullable=False),
        sa.Column("driver", sa.Text(), nullable=False),
        sa.Column("torch", sa.Text(), nullable=False),
        sa.Column("cuda", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False, server_default=""),
        sa.Column("withdrawn", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_runs")),
    )
    op.create_table(
        "finals",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("problem_id", INTEGER, nullable=False),
        sa.Column("default_config", sa.Text(), nullable=False),
        sa.Column("incumbent_config", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("fk_finals_problem_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_finals")),
        sa.UniqueConstraint("uid", name=op.f("uq_finals_uid")),
    )
    op.create_index(op.f("ix_finals_problem_id"), "finals", ["problem_id"])
    op.create_table(
        "trials",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("problem_id", INTEGER, nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("finals_id", INTEGER, nullable=True),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=True),
        sa.Column("samples_us", sa.JSON(), nullable=False),
        sa.Column("method", sa.Text(), nullable=True),
        sa.Column("cache", sa.Text(), nullable=True),
        sa.Column("bytes", sa.Double(), nullable=True),
        sa.Column("flops", sa.Double(), nullable=True),
        sa.Column("shared_memory", INTEGER, nullable=True),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("disturbed", sa.Text(), nullable=True),
        sa.Column("check_hash", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("late", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("overrules", sa.Boolean(), nullable=False, server_default=sa.true()),
        sa.ForeignKeyConstraint(["finals_id"], ["finals.id"], name=op.f("fk_trials_finals_id")),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("fk_trials_problem_id")),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_trials_run_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_trials")),
        sa.UniqueConstraint("uid", name=op.f("uq_trials_uid")),
    )
    op.create_index(op.f("ix_trials_problem_id"), "trials", ["problem_id"])
    op.create_table(
        "faults",
        sa.Column("problem_id", INTEGER, nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("check_hash", sa.Text(), nullable=False),
        sa.Column("excused_by", sa.Text(), nullable=True),
        sa.Column("excused", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("fk_faults_problem_id")),
        sa.PrimaryKeyConstraint("problem_id", "config", name=op.f("pk_faults")),
    )
    op.create_table(
        "winners",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("slot", sa.Text(), nullable=False),
        sa.Column("problem_id", INTEGER, nullable=False),
        sa.Column("finals_id", INTEGER, nullable=True),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("default_time_us", sa.Double(), nullable=True),
        sa.Column("shared_memory", INTEGER, nullable=False),
        sa.Column("disturbed", sa.Text(), nullable=True),
        sa.Column("tuned_at", sa.DateTime(), nullable=False),
        sa.Column("retired_at", sa.DateTime(), nullable=True),
        sa.Column("suspended", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("checked_against", sa.Text(), nullable=False, server_default="reference"),
        sa.ForeignKeyConstraint(["finals_id"], ["finals.id"], name=op.f("fk_winners_finals_id")),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("fk_winners_problem_id")),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_winners_run_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_winners")),
    )
    op.create_index(
        "uq_winners_slot",
        "winners",
        ["slot"],
        unique=True,
        sqlite_where=sa.text("retired_at IS NULL"),
        postgresql_where=sa.text("retired_at IS NULL"),
    )
    op.create_index("ix_winners_slot", "winners", ["slot", "id"])


def _create_counters() -> None:
    counter = op.create_table(
        "revision",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("value", INTEGER, nullable=False),
        sa.Column("store_id", sa.Text(), nullable=False, server_default=""),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_revision")),
    )
    op.bulk_insert(counter, [{"id": 1, "value": 0, "store_id": uuid.uuid4().hex}])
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
    op.bulk_insert(tallies, [{"status": status, "trials": 0} for status in STATUSES])


def _create_queue() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("device_key", sa.Text(), nullable=False),
        sa.Column("shapes", sa.JSON(), nullable=False),
        sa.Column("budget", INTEGER, nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("shapes_done", INTEGER, nullable=False),
        sa.Column("trials", INTEGER, nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("ended_at", sa.DateTime(), nullable=True),
        sa.Column("triton", sa.Text(), nullable=False, server_default=""),
        sa.Column("source", sa.Text(), nullable=False, server_default=""),
        sa.Column("priority", INTEGER, nullable=False, server_default="0"),
        sa.Column("from_miss", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("reports", INTEGER, nullable=False, server_default="0"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_jobs")),
    )
    op.create_index(op.f("ix_jobs_state"), "jobs", ["state"])
    op.create_index(
        "uq_jobs_request",
        "jobs",
        ["request"],
        unique=True,
        sqlite_where=sa.text("state IN ('queued', 'running')"),
        postgresql_where=sa.text("state IN ('queued', 'running')"),
    )
    op.create_table(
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
