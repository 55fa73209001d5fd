"""The line to a worker that is behind an actor."""

import asyncio
import contextlib
import logging
import os
from typing import Any

import msgspec
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from abreast_server.cluster.joining import NAMESPACE
from abreast_server.workers.interface import WorkerLost
from abreast_server.workers.messages import Outcome, Work, encode

log = logging.getLogger("abreast")

_PIECE_BYTES = 16 << 20
_PING_SECONDS = 0.5
_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


class ActorLine:
    def __init__(self, name: str, actor: Any = None) -> None:
        self.cut_off = False
        self.last_error = ""
        self._name, self._actor = name, actor

    async def run(self, work: Work) -> Outcome:
        if (answer := await self.call("run", encode(work))) is None:
            raise WorkerLost
        return _decode_outcome(answer)

    async def fetch(self, files: dict[str, str]) -> dict[str, str]:
        there: dict[str, str] = await self.call("held", list(files))
        for digest in files.keys() - there.keys():
            with contextlib.suppress(FileNotFoundError), open(files[digest], "rb") as file:
                size = os.fstat(file.fileno()).st_size
                for offset in range(0, size or 1, _PIECE_BYTES):
                    piece = await asyncio.to_thread(file.read, _PIECE_BYTES)
                    there[digest] = await self.call("store", digest, offset, piece, size)
        return there

    def release(self) -> None:
        """Each front has a connection of its own."""

    def close(self) -> None:
        self._actor = None

    async def call(self, method: str, *arguments: Any, watched: bool = True) -> Any:
        """While a watched call lasts, `cut_off` tells a silent node from a slow example."""
        watching = asyncio.create_task(self._watch()) if watched else None
        try:
            if self._actor is None:
                self._actor = await asyncio.to_thread(ray.get_actor, self._name, NAMESPACE)
            answer = await getattr(self._actor, method).remote(*arguments)
        except (RayError, ValueError) as error:  # a ValueError is for a name that is gone
            self.cut_off = not isinstance(error, OutOfMemoryError | RayTaskError)
            self.last_error = str(error)
            if not self.cut_off:  # such as a node's full disk
                log.error("a Ray actor has failed: %s", error)
            raise WorkerLost from error
        finally:
            if watching:
                watching.cancel()
        self.cut_off = False
        return answer

    async def _watch(self) -> None:
        await asyncio.sleep(_PING_SECONDS)
        while self._actor is not None:
            ping = self._actor.ping.remote().future()
            while True:
                await asyncio.sleep(_PING_SECONDS)
                self.cut_off = not ping.done() or ping.exception() is not None
                if ping.done():
                    break
