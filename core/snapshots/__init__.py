"""The file that carries winners, and perhaps trials, from a store to programs and other stores. Start at `contents`."""

from tiletune.core.snapshots.contents import (
    SHIPPED_PATH,
    SHIPPED_TRIALS_PATH,
    Archive,
    ArchivedTrial,
    FinalsHeader,
    Form,
    ProblemHistory,
    Snapshot,
)
from tiletune.core.snapshots.lazy import LazySnapshot
from tiletune.core.snapshots.read import decode, decode_archive, peek, shipped, shipped_archive, spec_from_json
from tiletune.core.snapshots.write import archive_pieces, encode, etag, is_intact, pieces

__all__ = [
    "SHIPPED_PATH",
    "SHIPPED_TRIALS_PATH",
    "Archive",
    "ArchivedTrial",
    "FinalsHeader",
    "Form",
    "LazySnapshot",
    "ProblemHistory",
    "Snapshot",
    "archive_pieces",
    "decode",
    "decode_archive",
    "encode",
    "etag",
    "is_intact",
    "peek",
    "pieces",
    "shipped",
    "shipped_archive",
    "spec_from_json",
]
