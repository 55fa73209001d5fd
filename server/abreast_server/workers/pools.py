"""A server's two pools: one for the app's functions, and one for submitted programs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Generic, Protocol, TypeVar

from abreast_server.settings import Settings
from abreast_server.workers.messages import AppSource, FunctionInfo
from abreast_server.workers.pool import Startup


class AnyPool(Protocol):
    functions: dict[str, FunctionInfo]
    startup: Startup
    alive: int

    def start(self) -> None: ...

    async def stop(self) -> None: ...


P = TypeVar("P", bound=AnyPool)


class Pools(Generic[P]):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._served: P | None = None
        self._submitted: P | None = None

    async def started(self) -> None:
        """Waits until every function has answered its example. Raises StartError if the app cannot load."""
        if first := self._first_pool():
            await first.startup.wait()

    @property
    def functions(self) -> dict[str, FunctionInfo]:
        return self._served.functions if self._served else {}

    @property
    def ready(self) -> bool:
        return first.alive > 0 if (first := self._first_pool()) else self._submitted is not None

    @contextlib.asynccontextmanager
    async def _pools(
        self, app: AppSource | None, new: Callable[[AppSource | None], P]
    ) -> AsyncIterator[None]:
        self._served, self._submitted = new(app) if app else None, new(None)
        if first := self._first_pool():
            first.start()
        try:
            yield
        finally:
            pools = [pool for pool in (self._served, self._submitted) if pool]
            self._served = self._submitted = None
            await asyncio.gather(*(pool.stop() for pool in pools))

    def _first_pool(self) -> P | None:
        """The one that starts with the server. Only a worker can tell whether there is a GPU."""
        return self._served or (self._submitted if self.settings.device == "cuda" else None)
