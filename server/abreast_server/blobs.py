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
from typing import IO, Protocol

from abreast_server.replies import Refusal

_PREFIX = "abreast-blobs-"
_ENTRY_BYTES = 64 << 10  # charged for each file, so that tiny ones are bounded too
_WRITE_BYTES = 4 << 20


class Keeper(Protocol):
    """Whoever owns the folder, and decides what stays in it."""

    folder: Path | None

    async def open(self) -> Path: ...

    def added(self, digest: str, size: int) -> None: ...

    def used(self, digest: str) -> None: ...

    def close(self) -> None: ...


class BlobStore:
    """Writes and finds files. Several fronts' stores may have one keeper."""

    def __init__(self, most_bytes: int, keeper: Keeper) -> None:
        self._most_bytes, self._keeper = most_bytes, keeper
        self._arriving = 0

    def __contains__(self, digest: str) -> bool:
        return self.path(digest) is not None

    def path(self, digest: str) -> str | None:
        if (folder := self._keeper.folder) and os.access(path := f"{folder}/{digest}", os.F_OK):
            self._keeper.used(digest)
            return path
        return None

    async def put(self, digest: str, pieces: AsyncIterator[bytes]) -> None:
        try:
            folder = await self._keeper.open()
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                with open(Path(scratch, digest), "wb") as file:
                    found, size = await self._receive(pieces, file)
                if found != digest:
                    raise Refusal("bad_request", "the SHA-256 of the body is not the digest in the path")
                Path(scratch, digest).rename(folder / digest)
        except OSError as error:
            raise Refusal("too_large", f"the server cannot store the upload: {error.strerror}") from None
        self._keeper.added(digest, size)

    def close(self) -> None:
        self._keeper.close()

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


class BlobFolder:
    """Forgets the least recently used when full: a client sends again whatever is missing."""

    def __init__(self, most_bytes: int) -> None:
        self.folder: Path | None = None
        self._most_bytes = most_bytes
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._kept = 0
        self._cleanup = contextlib.ExitStack()

    async def open(self) -> Path:
        if self.folder is None or not self.folder.exists():
            self.close()
            self.folder = private_folder(self._cleanup)
        return self.folder

    def added(self, digest: str, size: int) -> None:
        self._kept += size + _ENTRY_BYTES - self._sizes.pop(digest, 0)
        self._sizes[digest] = size + _ENTRY_BYTES
        while self.folder and self._kept > self._most_bytes and len(self._sizes) > 1:
            oldest, size = self._sizes.popitem(last=False)
            self._kept -= size
            (self.folder / oldest).unlink(missing_ok=True)

    def used(self, digest: str) -> None:
        if digest in self._sizes:
            self._sizes.move_to_end(digest)

    def close(self) -> None:
        self._cleanup.close()
        self._sizes.clear()
        self.folder, self._kept = None, 0


def private_folder(cleanup: contextlib.ExitStack) -> Path:
    """Its maker holds a lock on it, so that one left by a killed process can be told apart, and removed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):
                _lock(folder, held)
                shutil.rmtree(folder)
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX)))
    _lock(folder, cleanup)
    return folder


def _lock(folder: Path, held: contextlib.ExitStack) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
