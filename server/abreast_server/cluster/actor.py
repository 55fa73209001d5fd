"""What runs on a node: an actor that starts one worker process, and passes it messages and files.

A process apart from the actor, so that its limits and its death are its own. The actor lives to report that
an example has killed the worker, which a lost node never does.
"""

import asyncio
import contextlib
import os
from importlib.metadata import version

import msgspec

from abreast_server.blobs import BlobFolder, private_folder
from abreast_server.cluster.packing import Package, unpack
from abreast_server.workers.interface import WorkerLost
from abreast_server.workers.messages import Assignment, Hello, Work
from abreast_server.workers.process import ProcessWorker

_decode_work = msgspec.msgpack.Decoder(Work).decode


class AbreastWorker:
    """Messages are MessagePack, and None stands for the worker's death."""

    def __init__(self, cache_bytes: int) -> None:
        self._blobs = BlobFolder(cache_bytes)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._blobs.close)
        self._worker: ProcessWorker | None = None

    async def start(self, servers_version: str, message: bytes, package: bytes | None) -> bytes | None:
        if (own := version("abreast")) != servers_version:
            return msgspec.msgpack.encode(Hello(error=f"a node has Abreast {own}, not {servers_version}"))
        assignment = msgspec.msgpack.decode(message, type=Assignment)
        if assignment.app and package:
            contents, folder = msgspec.msgpack.decode(package, type=Package), private_folder(self._cleanup)
            assignment.app, cwd = unpack(contents, assignment.app, folder)
            os.chdir(cwd)
        self._worker = ProcessWorker(assignment)
        with contextlib.suppress(WorkerLost):
            return msgspec.msgpack.encode(await self._worker.start())
        return None

    async def run(self, message: bytes) -> bytes | None:
        assert self._worker, "the worker has not started"
        with contextlib.suppress(WorkerLost):
            return msgspec.msgpack.encode(await self._worker.line.run(_decode_work(message)))
        return None

    async def held(self, digests: list[str]) -> dict[str, str]:
        folder = await self._blobs.open()
        for digest in digests:
            self._blobs.used(digest)
        return {digest: str(folder / digest) for digest in digests if (folder / digest).exists()}

    async def store(self, digest: str, offset: int, piece: bytes, size: int) -> str:
        """The pieces of a blob come in order. Returns where it lies once it is whole."""
        folder = await self._blobs.open()
        with open(folder / "arriving", "ab" if offset else "wb") as file:
            await asyncio.to_thread(file.write, piece)
        if offset + len(piece) == size:
            (folder / "arriving").rename(folder / digest)
            self._blobs.added(digest, size)
        return str(folder / digest)

    async def ping(self) -> None:
        """Shows that the node answers."""

    async def ended(self) -> str:
        assert self._worker, "the worker has not started"
        return await self._worker.ended()

    async def stop(self) -> None:
        if self._worker:
            await self._worker.stop()
        self._cleanup.close()
