"""Runs a server, of one front or several, until a signal stops it."""

import asyncio
import contextlib
import gc
import multiprocessing
import resource
import socket
from pathlib import Path

import uvloop

from abreast_server import machine
from abreast_server.announcing import announce
from abreast_server.front import Front
from abreast_server.fronts.supervisor import Supervisor
from abreast_server.http.access import is_loopback
from abreast_server.http.listening import http_server, listen
from abreast_server.settings import Settings
from abreast_server.workers.messages import AppModule, AppSource
from abreast_server.workers.pool import StartError


def serve(file: Path | None, settings: Settings) -> None:
    """Raises StartError if it cannot listen, or the app cannot load, and FrontDied if one of several does."""
    if not (settings.api_key or is_loopback(settings.host)):
        raise StartError(
            f"listening on {settings.host!r} needs an API key: set ABREAST_API_KEY or --api-key-file"
        )
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # a soft limit of 1,024 is usual
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))
    listeners = listen(settings.host, settings.port, settings.fronts or machine.fronts())
    with contextlib.ExitStack() as sockets:
        for listener in listeners:
            sockets.enter_context(listener)
        uvloop.run(_run(source_of(file.resolve()) if file else None, settings, listeners))


def source_of(file: Path) -> AppSource:
    return AppSource([AppModule(file.stem, str(file))], None, [str(file.parent)], [str(file)])


async def _run(app: AppSource | None, settings: Settings, listeners: list[socket.socket]) -> None:
    host, port = listeners[0].getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    server = _LoneFront(settings, *listeners) if len(listeners) == 1 else Supervisor(settings, listeners)
    print(f"Abreast is listening on {url}", flush=True)
    async with server.running(app):
        _drain_when_orphaned(server)
        gc.freeze()  # or every full collection walks all that has been imported
        serving, starting = asyncio.create_task(server.serve()), asyncio.create_task(server.started())
        await asyncio.wait([serving, starting], return_when=asyncio.FIRST_COMPLETED)
        if starting.done() and starting.exception():
            server.drain()
        elif starting.done():
            announce(server.functions, url, keyed=bool(settings.api_key))
        await serving
        if not starting.cancel():
            starting.result()


def _drain_when_orphaned(server: "_LoneFront | Supervisor") -> None:
    """With --reload the server is the child of a watcher, which cannot pass on a SIGKILL."""
    if watcher := multiprocessing.parent_process():
        loop = asyncio.get_running_loop()

        def orphaned() -> None:
            loop.remove_reader(watcher.sentinel)
            server.drain()

        loop.add_reader(watcher.sentinel, orphaned)


class _LoneFront(Front):
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        super().__init__(settings)
        self._listener, self._server = listener, http_server(self, listener)

    async def serve(self) -> None:
        await self._server.serve([self._listener])

    def drain(self) -> None:
        self._server.should_exit = True
