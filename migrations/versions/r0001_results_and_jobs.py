"""Results, winners and jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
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
        sa.Column("attempts", INTEGER, nullable=False),
        sa.Column("lease_token", sa.Text(), nullable=True),
        sa.Column("lease_ends_at", sa.DateTime(), nullable=True),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("ended_at", sa.DateTime(), nullable=True),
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
        "kernels",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("spec", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_kernels")),
    )
    op.create_table(
        "revision",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("value", INTEGER, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_revision")),
    )
    op.create_table(
        "runs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("card", sa.Text(), nullable=False),
        sa.Column("driver", sa.Text(), nullable=False),
        sa.Column("torch", sa.Text(), nullable=False),
        sa.Column("cuda", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_runs")),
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
    op.create_table(
        "faults",
        sa.Column("problem_id", INTEGER, nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("check_hash", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("fk_faults_problem_id")),
        sa.PrimaryKeyConstraint("problem_id", "config", name=op.f("pk_faults")),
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
        sa.ForeignKeyConstraint(["finals_id"], ["finals.id"], name=op.f("fk_trials_finals_id")),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("fk_trials_problem_id")),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_trials_run_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_trials")),
        sa.UniqueConstraint("uid", name=op.f("uq_trials_uid")),
    )
    op.create_index(op.f("ix_trials_problem_id"), "trials", ["problem_id"])
    op.create_table(
        "winners",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("slot", sa.Text(), nullable=False),
        sa.Column("problem_id", INTEGER, nullable=False),
        sa.Column("finals_id", INTEGER, nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("default_time_us", sa.Double(), nullable=True),
        sa.Column("shared_memory", INTEGER, nullable=False),
        sa.Column("disturbed", sa.Text(), nullable=True),
        sa.Column("tuned_at", sa.DateTime(), nullable=False),
        sa.Column("retired_at", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(["finals_id"], ["finals.id"], name=op.f("fk_winners_finals_id")),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("fk_winners_problem_id")),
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
    op.execute("INSERT INTO revision (id, value) VALUES (1, 0)")
