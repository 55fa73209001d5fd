"""Runs a front under uvicorn until a signal stops it."""

import asyncio
import gc
import shlex
import signal
import socket
import sys
from pathlib import Path

import msgspec
import uvicorn
import uvloop

from abreast_server.front import Front
from abreast_server.http.access import is_loopback
from abreast_server.http.app import HttpApp
from abreast_server.settings import Settings
from abreast_server.workers.messages import AppModule, AppSource, FunctionInfo
from abreast_server.workers.pool import StartError

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection
_LONGEST_CURL_BODY = 600


def serve(file: Path | None, settings: Settings) -> None:
    """Raises StartError if it cannot listen, or the app cannot load."""
    if not (settings.api_key or is_loopback(settings.host)):
        raise StartError(
            f"listening on {settings.host!r} needs an API key: set ABREAST_API_KEY or --api-key-file"
        )
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise StartError(f"cannot listen on {settings.host} port {settings.port}: {error}") from None
    with listener:
        uvloop.run(_run(_source(file.resolve()) if file else None, settings, listener))


def _source(file: Path) -> AppSource:
    return AppSource([AppModule(file.stem, str(file))], None, [str(file.parent)], [str(file)])


async def _run(app: AppSource | None, settings: Settings, listener: socket.socket) -> None:
    front = Front(settings)
    server = uvicorn.Server(
        uvicorn.Config(
            HttpApp(front),
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,
        )
    )
    # uvicorn raises the signal again after draining, which by default would end us before our workers.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    gc.freeze()
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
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
            _announce(front.functions, url, keyed=bool(settings.api_key))
        await serving
        if not starting.cancel():
            starting.result()


def _announce(functions: dict[str, FunctionInfo], url: str, keyed: bool) -> None:
    key = ' -H "Authorization: Bearer $ABREAST_API_KEY"' if keyed else ""
    for name, info in functions.items():
        body = msgspec.json.encode(info.example).decode()
        if info.takes_bytes:
            data = "--data-binary @FILE"
        else:
            data = (
                f"-d {shlex.quote(body)}"
                if info.example and len(body) <= _LONGEST_CURL_BODY
                else "-d @FILE.json"
            )
        explanation = info.explanation.strip().replace("\n", "\n  ")
        print(f"\n{name} (tier: {info.tier})\n  {explanation}\n  curl {url}/v1/functions/{name}{key} {data}")
    print(f"\nReady. Docs are at {url}/docs")
    sys.stdout.flush()
