"""Reads and replaces whole files."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tiletune.core.errors import BadInput


def read_content(path: Path) -> bytes:
    """Unpacks it if it is gzipped."""
    try:
        content = path.read_bytes()
        return zlib.decompress(content, 16 + zlib.MAX_WBITS) if content.startswith(b"\x1f\x8b") else content
    except OSError as error:
        raise BadInput(error.strerror or str(error)) from error
    except zlib.error as error:
        raise BadInput("its compressed data is damaged") from error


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
