"""Encodes each device's snapshot once per change, and sends it to many clients without a copy for each."""

import asyncio
import hashlib
import zlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from tiletune.core import snapshots
from tiletune.core.devices import Device
from tiletune.core.lookup.view import View

MOST_KEPT = 32
_CHUNK_BYTES = 2**16
_GZIP = 16 + zlib.MAX_WBITS


class Encoded(NamedTuple):
    revision: int
    etag: str
    gzipped: bytes
    size: int

    async def chunks(self, gzipped: bool) -> AsyncIterator[bytes]:
        """Small, and with a pause after each, so that lookups get their turn."""
        inflater = zlib.decompressobj(_GZIP)
        for start in range(0, len(self.gzipped), _CHUNK_BYTES):
            rest = self.gzipped[start : start + _CHUNK_BYTES]
            while rest:
                yield rest if gzipped else inflater.decompress(rest, _CHUNK_BYTES)
                rest = inflater.unconsumed_tail
                await asyncio.sleep(0)
        if not gzipped:
            yield inflater.flush()


class Snapshots:
    def __init__(self) -> None:
        self._kept: dict[Device, Encoded] = {}
        self._encoding = asyncio.Lock()

    async def get(self, device: Device, latest_view: Callable[[], View]) -> Encoded:
        wanted = latest_view().revision
        if (kept := self._kept.get(device)) and kept.revision == wanted:
            return kept
        async with self._encoding:
            view = latest_view()
            # Those that queued behind one encoding share it, even if winners have changed again since.
            if not ((kept := self._kept.pop(device, None)) and wanted <= kept.revision <= view.revision):
                kept = await asyncio.to_thread(_encode, view.revision, view.snapshot(device))
            self._kept[device] = kept
            if len(self._kept) > MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            return kept


def _encode(revision: int, content: snapshots.Snapshot) -> Encoded:
    digest, deflater, gzipped, size = hashlib.sha256(), zlib.compressobj(3, wbits=_GZIP), bytearray(), 0
    for piece in snapshots.pieces(content):
        digest.update(piece)
        gzipped += deflater.compress(piece)
        size += len(piece)
    return Encoded(revision, snapshots.etag(digest.hexdigest()), bytes(gzipped + deflater.flush()), size)
