"""Results go to stdout and everything else to stderr. Users' text is never read as markup.

Tables fit the terminal, or 80 columns where there is none. What is too long is wrapped, and never cut.
"""

import itertools
import json
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

_GAP = "  "
# Below this, a cell's text would be wrapped into a column of letters.
_NARROWEST = 4


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    """Records become objects, and their times in UTC end in Z, as the service writes them."""
    print(json.dumps(document, allow_nan=False, default=msgspec.to_builtins), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None, notes: int = 0) -> None:
    """If the table is too wide, its last `notes` columns become labelled lines under each row."""
    table, console = [header, *rows], _console()
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    kept = len(header) - (notes if _total(widths) > console.width else 0)
    widths = _narrowed(widths[:kept], console.width)
    head = [*(_lines(console, [title], [console.width]) if title else ()), *_lines(console, header[:kept], widths)]
    console.print(Text("\n".join(head), "bold"), soft_wrap=True)
    for row in table[1:]:
        below = [(f"{_GAP}{name}", cell) for name, cell in zip(header[kept:], row[kept:], strict=True) if cell]
        print(*_lines(console, row[:kept], widths), *_labelled_lines(console, below), sep="\n")


def print_fields(fields: Iterable[tuple[str, str]]) -> None:
    """Prints each as `label: text`, with the texts aligned."""
    for line in _labelled_lines(_console(), list(fields)):
        print(line)


def microseconds(value: float | None) -> str:
    return "failed" if value is None else f"{value:,.2f}" if value < 1000 else f"{value:,.0f}"


def _console() -> Console:
    return Console(width=shutil.get_terminal_size().columns)


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _narrowed(widths: Sequence[int], room: int) -> list[int]:
    """Only the widest columns give way, so that numbers stay on one line."""
    limit = room
    while limit > _NARROWEST and _total([min(width, limit) for width in widths]) > room:
        limit -= 1
    return [min(width, limit) for width in widths]


def _labelled_lines(console: Console, fields: Sequence[tuple[str, str]]) -> Iterator[str]:
    width = max((len(label) + 1 for label, _ in fields), default=0)
    for label, text in fields:
        yield from _lines(console, [f"{label}:", text], [width, max(_NARROWEST, console.width - width - 1)], gap=" ")


def _lines(console: Console, cells: Sequence[str], widths: Sequence[int], gap: str = _GAP) -> Iterator[str]:
    wrapped = [
        [line.plain for line in Text(cell).wrap(console, width, overflow="fold")]
        for cell, width in zip(cells, widths, strict=True)
    ]
    for parts in itertools.zip_longest(*wrapped, fillvalue=""):
        yield gap.join(map(set_cell_size, parts, widths)).rstrip()
