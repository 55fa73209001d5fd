"""Runs a front under uvicorn until a signal stops it."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import ssl
from pathlib import Path

import uvicorn
import uvloop

from abreast_server import machine
from abreast_server.announcing import announce
from abreast_server.front import Front
from abreast_server.http.access import is_loopback
from abreast_server.http.app import HttpApp
from abreast_server.http.connections import Shortcut
from abreast_server.settings import Settings
from abreast_server.workers.messages import AppModule, AppSource
from abreast_server.workers.pool import StartError

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection


def serve(file: Path | None, settings: Settings) -> None:
    """Raises StartError if it cannot listen, or the app cannot load."""
    if not (settings.api_key or is_loopback(settings.host)):
        raise StartError(
            f"listening on {settings.host!r} needs an API key: set ABREAST_API_KEY or --api-key-file"
        )
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # a soft limit of 1,024 is usual
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise StartError(f"cannot listen on {settings.host} port {settings.port}: {error}") from None
    with listener:
        uvloop.run(_run(source_of(file.resolve()) if file else None, settings, listener))


def source_of(file: Path) -> AppSource:
    return AppSource([AppModule(file.stem, str(file))], None, [str(file.parent)], [str(file)])


def _config(app: HttpApp, host: str, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=Shortcut(app, host).protocol(),
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_seconds,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_keyfile_password=settings.ssl_keyfile_password,
        ssl_ca_certs=settings.ssl_ca_certs,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
    )
    try:
        config.load()
    except OSError as error:
        raise StartError(f"cannot load the TLS certificate or key: {error}") from None
    return config


async def _run(app: AppSource | None, settings: Settings, listener: socket.socket) -> None:
    front = Front(settings)
    host, port = listener.getsockname()[:2]
    server = uvicorn.Server(_config(HttpApp(front), host, settings))
    # uvicorn raises the signal again after draining, which by default would end us before our workers.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    gc.freeze()
    machine.reuse_large_buffers()
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    print(f"Abreast is listening on {url}", flush=True)
    async with front.running(app):
        serving, starting = (
            asyncio.create_task(server.serve([listener])),
            asyncio.create_task(front.started()),
        )
        await asyncio.wait([serving, starting], return_when=asyncio.FIRST_COMPLETED)
        if starting.done() and starting.exception():
            server.should_exit = True
        elif starting.done():
            announce(front.functions, url, keyed=bool(settings.api_key))
        await serving
        if not starting.cancel():
            starting.result()
