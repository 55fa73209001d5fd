"""Uploaded programs and weights, named by the SHA-256 of their bytes."""

import asyncio
import hashlib
from collections import OrderedDict

from abreast_server.replies import Refusal

_ENTRY_BYTES = 256  # bookkeeping, so that tiny blobs are bounded too


class BlobStore:
    """Forgets the least recently used when full: a client sends again whatever is missing."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._blobs: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    async def put(self, digest: str, data: bytes) -> None:
        if (await asyncio.to_thread(hashlib.sha256, data)).hexdigest() != digest:
            raise Refusal("bad_request", "the SHA-256 of the body is not the digest in the path")
        if self.get(digest) is None:
            self._blobs[digest] = data
            self._bytes += len(data) + _ENTRY_BYTES
        while self._bytes > self._most_bytes:
            self._bytes -= len(self._blobs.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, digest: str) -> bytes | None:
        if digest in self._blobs:
            self._blobs.move_to_end(digest)
        return self._blobs.get(digest)
