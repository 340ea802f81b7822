"""Results go to stdout and everything else to stderr. Users' text is never read as markup."""

import json
import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    """Records become objects, and their times in UTC end in Z, as the service writes them."""
    print(json.dumps(document, allow_nan=False, default=msgspec.to_builtins), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=None if sys.stdout.isatty() else 400, highlight=False)
    if title:
        console.print(Text(title, "bold"))
    console.print(table)


def microseconds(value: float | None) -> str:
    return "failed" if value is None else f"{value:,.2f}" if value < 1000 else f"{value:,.0f}"
