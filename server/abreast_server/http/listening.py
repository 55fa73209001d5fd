"""The listening sockets, and uvicorn on one of them."""

import contextlib
import signal
import socket
import ssl
import sys
from collections.abc import Iterator

import uvicorn

from abreast_server import machine
from abreast_server.front import Front
from abreast_server.http.app import HttpApp, UnmountedApp
from abreast_server.http.connections import Shortcut
from abreast_server.settings import Settings
from abreast_server.workers.pool import StartError

_BACKLOG = 4096
_SPARE_BYTES = 64 << 20
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection


def listen(host: str, port: int, fronts: int) -> list[socket.socket]:
    """A socket for each front. Linux spreads connections over them; on one shared socket, one front wins."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # First without sharing, so that a port in use is an error even if its owner would share it.
        first = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        if fronts == 1 or sys.platform != "linux":
            return [first] * fronts
        with first:
            address = first.getsockname()
        return [
            socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=True)
            for _ in range(fronts)
        ]
    except OSError as error:
        raise StartError(f"cannot listen on {host} port {port}: {error}") from None


def http_server(front: Front, listener: socket.socket) -> uvicorn.Server:
    """From now on, a signal makes it drain."""
    server = uvicorn.Server(_config(UnmountedApp(front), listener.getsockname()[0], front.settings))
    # uvicorn raises the signal again after draining, which by default would end us before our workers.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    machine.reuse_large_buffers(_SPARE_BYTES)
    return server


def require_tls_files(settings: Settings) -> None:
    """Before several fronts load them: each would report a fault, and none can ask for a password."""

    def password() -> str:
        if settings.ssl_keyfile_password is None:
            raise OSError("the key is encrypted: set ABREAST_SSL_KEYFILE_PASSWORD")
        return settings.ssl_keyfile_password

    if settings.ssl_certfile:
        with _loading_tls():
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password)
            if settings.ssl_ca_certs:
                context.load_verify_locations(settings.ssl_ca_certs)


@contextlib.contextmanager
def _loading_tls() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"cannot load the TLS certificate or key: {error}") from None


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
    with _loading_tls():
        config.load()
    return config
