"""Connects this process to a running Ray cluster."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any

import ray

from abreast_server.http.access import is_loopback
from abreast_server.settings import Settings
from abreast_server.workers.pool import StartError

NAMESPACE = "abreast"
_KNOCK_SECONDS = 5
_JOIN_SECONDS = 30


@contextlib.asynccontextmanager
async def joined(address: str, settings: Settings) -> AsyncIterator[None]:
    if ray.is_initialized():  # by the app in which the service is mounted
        yield
        return
    _require_no_secret_argument(settings)
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()
    # A daemon, since Ray tries a wrong address for many minutes and cannot be interrupted.
    threading.Thread(target=_join, args=(address, outcome), daemon=True).start()
    try:
        await asyncio.wait_for(asyncio.wrap_future(outcome), _JOIN_SECONDS)
    except Exception as error:
        cause = str(error) or f"no answer in {_JOIN_SECONDS} s"
        raise StartError(
            f"cannot join the Ray cluster at {address}: {cause}\n"
            "This machine must be one of its nodes: see `ray start --address`."
        ) from None
    _restore_sigterm()
    try:
        yield
    finally:
        ray.shutdown()


def _join(address: str, outcome: Future[None]) -> None:
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    try:
        if host:
            socket.create_connection((host, int(port)), _KNOCK_SECONDS).close()
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        local: dict[str, Any] = {"_node_ip_address": host} if is_loopback(host) else {}
        ray.init(address, namespace=NAMESPACE, include_dashboard=False, logging_level=logging.ERROR, **local)
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)


def _restore_sigterm() -> None:
    """Ray sets a handler behind Python's back, which prints a crash report."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _require_no_secret_argument(settings: Settings) -> None:
    for name in ("api_key", "ssl_keyfile_password"):
        flag = f"--{name.replace('_', '-')}"
        if getattr(settings, name) and any(each.partition("=")[0] == flag for each in sys.orig_argv):
            raise StartError(
                f"Ray shows a job's command line to the whole cluster: "
                f"set ABREAST_{name.upper()} instead of {flag}"
            )
