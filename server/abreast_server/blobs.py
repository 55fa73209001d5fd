"""Uploaded programs and weights: files in a private folder, named by the SHA-256 of their bytes."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from abreast_server.replies import Refusal

_PREFIX = "abreast-blobs-"
_ENTRY_BYTES = 64 << 10  # charged for each file, so that tiny ones are bounded too
_WRITE_BYTES = 4 << 20


class BlobStore:
    """Forgets the least recently used when full: a client sends again whatever is missing."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._kept = self._arriving = 0
        self._folder: Path | None = None
        self._cleanup = contextlib.ExitStack()

    def __contains__(self, digest: str) -> bool:
        if held := digest in self._sizes:
            self._sizes.move_to_end(digest)
        return held

    def path(self, digest: str) -> str | None:
        if self._folder and digest in self and (self._folder / digest).exists():
            return str(self._folder / digest)
        return None

    async def put(self, digest: str, pieces: AsyncIterator[bytes]) -> None:
        try:
            folder = self._opened()
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                with open(Path(scratch, digest), "wb") as file:
                    found, size = await self._receive(pieces, file)
                if found != digest:
                    raise Refusal("bad_request", "the SHA-256 of the body is not the digest in the path")
                Path(scratch, digest).rename(folder / digest)
        except OSError as error:
            raise Refusal("too_large", f"the server cannot store the upload: {error.strerror}") from None
        self._kept += size + _ENTRY_BYTES - self._sizes.pop(digest, 0)
        self._sizes[digest] = size + _ENTRY_BYTES
        while self._kept > self._most_bytes and len(self._sizes) > 1:
            oldest, size = self._sizes.popitem(last=False)
            self._kept -= size
            (folder / oldest).unlink(missing_ok=True)

    def close(self) -> None:
        self._cleanup.close()
        self._sizes.clear()
        self._folder, self._kept = None, 0

    async def _receive(self, pieces: AsyncIterator[bytes], file: IO[bytes]) -> tuple[str, int]:
        hashed, pending, size = hashlib.sha256(), bytearray(), 0

        def flush() -> None:
            hashed.update(pending)
            file.write(pending)
            pending.clear()

        try:
            async for piece in pieces:
                pending += piece
                size += len(piece)
                self._arriving += len(piece)
                if self._arriving > self._most_bytes:
                    raise Refusal("overloaded", "too many bytes are being uploaded: try again shortly")
                if len(pending) >= _WRITE_BYTES:
                    await asyncio.to_thread(flush)
            await asyncio.to_thread(flush)
        finally:
            self._arriving -= size
        return hashed.hexdigest(), size

    def _opened(self) -> Path:
        """A server holds a lock on its folder, so that one left by a killed server can be told apart."""
        if self._folder is None or not self._folder.exists():
            self.close()
            for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
                with contextlib.suppress(OSError), contextlib.ExitStack() as held:
                    if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):
                        _lock(folder, held)
                        shutil.rmtree(folder)
            folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX)))
            _lock(folder, self._cleanup)
            self._folder = folder
        return self._folder


def _lock(folder: Path, held: contextlib.ExitStack) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
