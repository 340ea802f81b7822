"""What a winner's result was compared with. Every earlier kernel had a reference."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("winners", sa.Column("checked_against", sa.Text(), nullable=False, server_default="reference"))
