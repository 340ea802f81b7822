"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

_ROWS_PER_PIECE = 1000


def csv_pieces(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """All text is quoted, so that no locale's separator can start a cell inside it."""
    lines = itertools.chain([header], rows)
    while batch := list(itertools.islice(lines, _ROWS_PER_PIECE)):
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in batch)
        yield text.getvalue().encode(errors="replace")


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime):
        return value.isoformat()
    if not isinstance(value, str):
        return value
    # Spreadsheets skip leading blanks, and some read full-width signs as the plain ones.
    is_formula = unicodedata.normalize("NFKC", value.lstrip()[:1]) in ("=", "+", "-", "@")
    return f"'{value}" if is_formula or value[:1] in ("\t", "\r", "\n") else str(value)
