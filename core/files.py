"""Reads and replaces whole files."""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tiletune.core.errors import BadInput, TooLarge


def read_content(path: Path, most_bytes: int | None = None) -> bytes:
    """Reads a file, and unpacks it if it is gzipped. Raises `BadInput` if it cannot, or if it is over `most_bytes`."""
    try:
        with path.open("rb") as file:
            return unpacked(file.read(most_bytes and most_bytes + 1), most_bytes)
    except OSError as error:
        raise BadInput(error.strerror or str(error)) from error


def unpacked(content: bytes, most_bytes: int | None = None) -> bytes:
    """Unpacks gzipped content, but never past `most_bytes`. Raises `BadInput` if it is damaged or larger."""
    limit, is_whole = most_bytes or sys.maxsize - 1, True
    if content.startswith(b"\x1f\x8b") and len(content) <= limit:
        inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
        with contextlib.suppress(zlib.error):
            content = inflater.decompress(content, limit + 1)
        is_whole = inflater.eof
    if len(content) > limit:
        raise TooLarge(f"it holds more than {limit / 2**20:g} MiB, which is the limit")
    if not is_whole:
        raise BadInput("its compressed data is damaged")
    return content


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old content or the new, and a failure leaves the old."""
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        with draft.open("xb") as file:
            yield file
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
