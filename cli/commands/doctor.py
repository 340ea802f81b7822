"""`tiletune doctor`."""

from tiletune.cli import options
from tiletune.cli.checks import check_machine
from tiletune.cli.output import print_json, print_table


def doctor(db: options.Database = None, as_json: options.Json = False) -> None:
    """Show what this machine can do."""
    checks = check_machine(db)
    if as_json:
        print_json({"checks": [check._asdict() for check in checks]})
    else:
        print_table(("check", "ok", "detail"), [(c.name, "yes" if c.ok else "no", c.detail) for c in checks])
