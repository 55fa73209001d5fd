"""HTTP to one server: the key, retries, and error replies turned into exceptions."""

import functools
import math
import random
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

import httpx
import msgspec

from abreast.errors import ServerError, UnreachableError
from abreast.wire import BLOB_HEAD, MEDIA_TYPE
from abreast.wire import parts as wire
from abreast.wire.parts import Failure, Part, Rows

REQUEST_BYTES = 16 << 20
_UPLOAD_PIECE_BYTES = 1 << 20
_TIMEOUT = httpx.Timeout(600, connect=5)
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=4)  # before the server closes an idle one
_BUSY = (429, 502, 503)
_PROXY_TIMED_OUT = 504
# Refusals that one example can cause. Sending the request in pieces finds which.
_DIVISIBLE = ("too_large", "worker_died", "run_time_limit")
_PIECES = 8

Blobs = Mapping[str, bytes | memoryview]  # by digest

_tls_context = functools.cache(httpx.create_ssl_context)  # takes longer to make than a small job to run
_parsed = functools.lru_cache(256)(httpx.URL)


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
        if api_key and not api_key.strip().isprintable():
            raise ValueError("the API key holds a line break or another control character")
        headers = {b"authorization": b"Bearer " + api_key.strip().encode()} if api_key else {}
        self._url = url.rstrip("/")
        try:
            _parsed(self._url)
        except httpx.InvalidURL as error:
            raise ValueError(f"{url!r} is not a URL: {error}") from None
        self._http = httpx.Client(headers=headers, verify=_tls_context(), timeout=_TIMEOUT, limits=_LIMITS)
        self._retry_seconds = retry_seconds
        self._answered = False
        weakref.finalize(self, self._http.close)

    def run(
        self, path: str, parts: list[Part], stop: threading.Event, carried: Blobs | None = None
    ) -> list[Part]:
        """Each example's outcome, in order. Those that have failed already stay here."""
        rows: list[Part] = [part for part in parts if isinstance(part, Rows)]
        outcomes = self._run_rows(path, rows, stop, carried or {}) if rows else []
        if len(rows) == len(parts):
            return outcomes
        pieces = iter(wire.cut(outcomes, [part.count for part in rows]))
        return [each for part in parts for each in (next(pieces) if isinstance(part, Rows) else [part])]

    def upload(self, digest: str, data: bytes | memoryview, stop: threading.Event) -> None:
        headers = {"content-type": "application/octet-stream"}
        self._request("PUT", f"/v1/blobs/{digest}", [data], headers, stop)

    def functions(self) -> dict[str, dict[str, Any]]:
        """The server's listing, by name."""
        listing = self._request("GET", "/v1/functions", [], {}, threading.Event())
        try:
            return {each["name"]: each for each in msgspec.json.decode(listing)["functions"]}
        except (ValueError, LookupError, TypeError) as error:
            raise self._not_abreast(error) from None

    def _run_rows(self, path: str, rows: list[Part], stop: threading.Event, carried: Blobs) -> list[Part]:
        count, body = wire.total(rows), wire.encode(rows)
        pieces = math.ceil(len(body) / REQUEST_BYTES)
        if pieces == 1 or count == 1:
            try:
                outcomes = wire.decode(self._post(path, body, stop, carried))
                if wire.total(outcomes) != count:
                    raise ValueError(f"{wire.total(outcomes)} outcomes for {count} examples")
                return outcomes
            except ValueError as error:
                raise self._not_abreast(error) from None
            except ServerError as error:
                if error.code not in _DIVISIBLE and (error.code != "proxy_limit" or carried):
                    raise
                if count == 1:
                    return [Failure(error.code, error.message)]
            pieces = _PIECES
        size = math.ceil(count / pieces)
        counts = [min(size, count - start) for start in range(0, count, size)]
        return [
            part for piece in wire.cut(rows, counts) for part in self._run_rows(path, piece, stop, carried)
        ]

    def _post(self, path: str, examples: bytes, stop: threading.Event, carried: Blobs) -> bytes:
        body: list[bytes | memoryview] = []
        for digest, data in carried.items():
            body += [BLOB_HEAD.pack(bytes.fromhex(digest), len(data)), data]
        headers = {"content-type": MEDIA_TYPE} | ({"abreast-blobs": str(len(carried))} if carried else {})
        return self._request("POST", path, [*body, examples], headers, stop)

    def _request(
        self,
        method: str,
        path: str,
        body: Sequence[bytes | memoryview],
        headers: dict[str, str],
        stop: threading.Event,
    ) -> bytes:
        headers = headers | {"content-length": str(sum(map(len, body)))}
        give_up, pause = math.inf, 0.05
        while not stop.is_set():
            problem: Exception
            try:
                content = _in_pieces(body, stop)
                reply = self._http.request(
                    method, _parsed(self._url + path), content=content, headers=headers
                )
            except httpx.TransportError as error:
                problem = UnreachableError(f"cannot reach an Abreast server at {self._url}: {error}")
                if not self._answered:
                    raise problem from None
            else:
                if reply.is_success:
                    self._answered = True
                    return reply.content
                problem = self._refusal(reply)
                if isinstance(problem, ServerError):
                    self._answered, passing = True, reply.status_code in _BUSY
                else:  # a proxy with no server behind it
                    passing = self._answered and reply.status_code in (*_BUSY, _PROXY_TIMED_OUT)
                if not passing:
                    raise problem
            give_up = min(give_up, time.monotonic() + self._retry_seconds)
            if time.monotonic() >= give_up:
                problem.add_note(f"The client tried again for {self._retry_seconds:g} s.")
                raise problem
            stop.wait(random.SystemRandom().uniform(pause / 2, pause))  # leaves the user's seed alone
            pause = min(2 * pause, 2.0)
        raise CancelledError

    def _refusal(self, reply: httpx.Response) -> Exception:
        try:
            error = msgspec.json.decode(reply.content, type=_ErrorReply).error
        except ValueError:
            if reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
                return ServerError("overloaded", f"a proxy at {self._url} limits the rate of requests")
            if reply.status_code == 413:
                return ServerError("proxy_limit", f"a proxy at {self._url} refuses a body this large")
            return self._not_abreast(f"HTTP {reply.status_code}")
        if error.code == "unauthorized":  # the server's own text is about HTTP headers
            remedy = "pass the server's key, or set ABREAST_API_KEY"
            return ServerError(error.code, f"the API key is missing or wrong for {self._url}: {remedy}")
        return ServerError(error.code, error.message, error.missing)

    def _not_abreast(self, cause: object) -> UnreachableError:
        return UnreachableError(f"{self._url} does not answer as an Abreast server does: {cause}")


def _in_pieces(body: Sequence[bytes | memoryview], stop: threading.Event) -> Iterator[bytes]:
    for data in body:
        for start in range(0, len(data), _UPLOAD_PIECE_BYTES):
            if stop.is_set():
                raise CancelledError
            yield bytes(data[start : start + _UPLOAD_PIECE_BYTES])
