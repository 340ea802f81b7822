"""Reads a recorded search space from a file in Kernel Tuner's cache format."""

import contextlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiletune.core.errors import BadInput
from tiletune.core.files import read_content
from tiletune.core.text import decode_text
from tiletune.core.values import Config

_NOT_ASCII = bytes(range(128, 256))
# Strings are matched, an unfinished last one too, so that braces inside them do not count.
_STRING_OR_BRACE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[{}]')
_ERROR_NAME = re.compile(r"\s*[^\W\d]")
# No kernel runs this long: such a time, like infinity and NaN, stands for a failure.
_FAILURE_MS = 1e20
_REMEDY = "give a Kernel Tuner cache file, plain or gzipped"


@dataclass(frozen=True)
class Landscape:
    """Every recorded config with its time, None for a failure. The order depends on the configs alone."""

    configs: tuple[Config, ...]
    times_us: tuple[float | None, ...]


def read_landscape(path: Path) -> Landscape:
    document = _parse(_read_text(path), path)
    if not isinstance(document, dict) or not isinstance(document.get("cache"), dict):
        raise BadInput(f'{path} has no "cache" object; {_REMEDY}')
    names = document.get("tune_params_keys")
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise BadInput(f'{path} has no list of parameter names in "tune_params_keys"; {_REMEDY}')
    if not document["cache"]:
        raise BadInput(f"{path} records no configs; give the file of a run that measured at least one")

    records = []
    for key, entry in document["cache"].items():
        try:
            records.append((_config(entry, names), _time_us(entry)))
        except ValueError as error:
            raise BadInput(f"{path}: cache entry {key!r} {error}; correct the entry or remove it") from None
    # A file lists configs in the order that some search tried them, which would betray where the good ones are.
    records.sort(key=lambda record: [_sort_key(value) for value in record[0].values()])
    configs, times_us = zip(*records, strict=True)
    return Landscape(configs, times_us)


def _read_text(path: Path) -> str:
    try:
        content = read_content(path)
    except BadInput as error:
        raise BadInput(f"cannot read {path}: {error}; {_REMEDY}") from None
    # JSON ends in ASCII, so other bytes at the end are from a character that was cut in two.
    return decode_text(content.rstrip(_NOT_ASCII))


def _parse(text: str, path: Path) -> Any:
    if not text.strip():
        raise BadInput(f"{path} is empty; {_REMEDY}")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and _is_cut_short(error):
            with contextlib.suppress(ValueError):
                return json.loads(_close_interrupted(text))
        raise BadInput(f"{path} is not valid JSON ({error}); {_REMEDY}") from None


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether only the end is at fault. Closing a file that is damaged earlier would silently drop whole entries."""
    return error.msg.startswith("Unterminated string") or "}" not in error.doc[error.pos :]


def _close_interrupted(text: str) -> str:
    """Drops what follows the last whole cache entry, and closes the cache and the document."""
    depth, end = 0, 0
    for token in _STRING_OR_BRACE.finditer(text):
        if token[0] in ("{", "}"):
            depth += 1 if token[0] == "{" else -1
            if depth == 2:
                end = token.end()
    return text[:end] + "}}" if depth > 0 else text


def _config(entry: object, names: list[str]) -> Config:
    if not isinstance(entry, dict):
        raise ValueError("is not an object")
    for name in names:
        if name not in entry:
            raise ValueError(f"lacks the parameter {name!r}")
    # Kernel Tuner allows lists as values. Configs hold scalars, so those become labels.
    return {name: json.dumps(entry[name]) if isinstance(entry[name], list | dict) else entry[name] for name in names}


def _time_us(entry: dict[str, Any]) -> float | None:
    if "__error__" in entry:
        return None
    if "time" not in entry:
        raise ValueError('has neither "time" nor "__error__"')
    time = entry["time"]
    if time is None or (isinstance(time, str) and _ERROR_NAME.match(time)):
        return None
    try:
        milliseconds = float(str(time))
    except ValueError:
        raise ValueError(f"has the time {time!r}, which is neither milliseconds nor an error name") from None
    if milliseconds <= 0:
        raise ValueError(f"has the time {time!r}, which is not positive")
    return milliseconds * 1000 if milliseconds < _FAILURE_MS else None


def _sort_key(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, repr(value))
