"""HTTP to one server: the key, retries, and error replies turned into exceptions."""

import functools
import math
import random
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError

import httpx
import msgspec

from abreast.errors import ServerError, UnreachableError
from abreast.wire import MEDIA_TYPE
from abreast.wire import parts as wire
from abreast.wire.parts import Failure, Part, Rows

REQUEST_BYTES = 16 << 20
_UPLOAD_PIECE_BYTES = 1 << 20
_TIMEOUT = httpx.Timeout(600, connect=5)
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=4)  # before the server closes an idle one
_BUSY = (429, 502, 503)
# Refusals that one example can cause. Sending the request in pieces finds which.
_DIVISIBLE = ("too_large", "worker_died", "run_time_limit")
_PIECES = 8

_tls_context = functools.cache(httpx.create_ssl_context)  # takes longer to make than a small job to run


class _Error(msgspec.Struct):
    code: str
    message: str
    missing: list[str] = []


class _ErrorReply(msgspec.Struct):
    error: _Error


class Connection:
    """Its sockets close when the client and the last of its jobs have let go of it."""

    def __init__(self, url: str, api_key: str | None, retry_seconds: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"the server's URL must start with http:// or https://, but it is {url!r}")
        headers = {b"authorization": b"Bearer " + api_key.strip().encode()} if api_key else {}
        self._url = url.rstrip("/")
        self._http = httpx.Client(headers=headers, verify=_tls_context(), timeout=_TIMEOUT, limits=_LIMITS)
        self._retry_seconds = retry_seconds
        self._answered = False
        weakref.finalize(self, self._http.close)

    def run(self, path: str, parts: list[Part], stop: threading.Event) -> list[Part]:
        """Each example's outcome, in order. Those that have failed already stay here."""
        rows: list[Part] = [part for part in parts if isinstance(part, Rows)]
        outcomes = self._run_rows(path, rows, stop) if rows else []
        if len(rows) == len(parts):
            return outcomes
        pieces = iter(wire.cut(outcomes, [part.count for part in rows]))
        return [each for part in parts for each in (next(pieces) if isinstance(part, Rows) else [part])]

    def upload(self, digest: str, data: bytes | memoryview, stop: threading.Event) -> None:
        self._request("PUT", f"/v1/blobs/{digest}", data, "application/octet-stream", stop)

    def _run_rows(self, path: str, rows: list[Part], stop: threading.Event) -> list[Part]:
        count, body = wire.total(rows), wire.encode(rows)
        pieces = math.ceil(len(body) / REQUEST_BYTES)
        if pieces == 1 or count == 1:
            try:
                outcomes = wire.decode(self._request("POST", path, body, MEDIA_TYPE, stop))
                if wire.total(outcomes) != count:
                    raise ValueError(f"{wire.total(outcomes)} outcomes for {count} examples")
                return outcomes
            except ValueError as error:
                raise UnreachableError(f"{self._url} does not answer as Abreast does: {error}") from None
            except ServerError as error:
                if error.code not in _DIVISIBLE:
                    raise
                if count == 1:
                    return [Failure(error.code, error.message)]
            pieces = _PIECES
        size = math.ceil(count / pieces)
        counts = [min(size, count - start) for start in range(0, count, size)]
        return [part for piece in wire.cut(rows, counts) for part in self._run_rows(path, piece, stop)]

    def _request(
        self, method: str, path: str, body: bytes | memoryview, media_type: str, stop: threading.Event
    ) -> bytes:
        headers = {"content-type": media_type, "content-length": str(len(body))}
        give_up, pause = math.inf, 0.05
        while not stop.is_set():
            problem: Exception
            try:
                content = body if isinstance(body, bytes) else _in_pieces(body)
                reply = self._http.request(method, self._url + path, content=content, headers=headers)
            except httpx.TransportError as error:
                problem = UnreachableError(f"cannot reach an Abreast server at {self._url}: {error}")
                if not self._answered:
                    raise problem from None
            else:
                self._answered = True
                if reply.is_success:
                    return reply.content
                problem = self._refusal(reply)
                if reply.status_code not in _BUSY:
                    raise problem
            give_up = min(give_up, time.monotonic() + self._retry_seconds)
            if time.monotonic() >= give_up:
                raise problem
            stop.wait(random.SystemRandom().uniform(pause / 2, pause))  # leaves the user's seed alone
            pause = min(2 * pause, 2.0)
        raise CancelledError

    def _refusal(self, reply: httpx.Response) -> Exception:
        try:
            error = msgspec.json.decode(reply.content, type=_ErrorReply).error
        except msgspec.DecodeError:
            return UnreachableError(f"{self._url} answered HTTP {reply.status_code}, and not as Abreast does")
        return ServerError(error.code, error.message, error.missing)


def _in_pieces(data: memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), _UPLOAD_PIECE_BYTES):
        yield bytes(data[start : start + _UPLOAD_PIECE_BYTES])
