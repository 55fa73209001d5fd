"""Recognises the head of a plain call, and remembers it: a caller sends the same few again and again."""

import re
from typing import NamedTuple

from abreast_server.http import carrying
from abreast_server.http.app import HttpApp
from abreast_server.http.calls import route_for, timeout_of
from abreast_server.replies import Refusal

LONGEST_HEAD = 4096
_HEADS_KEPT = 4096

# Stricter than HTTP. Whatever does not match is left to a full parser.
_HEAD = re.compile(rb"POST (/[\w./-]+) HTTP/1\.1((?:\r\n[\w-]+:[ -~]*)+)")
_SPECIAL = frozenset({b"transfer-encoding", b"content-encoding", b"expect", b"upgrade", carrying.HEADER})


class Head(NamedTuple):
    target: str
    codec: str
    program: bool
    length: int
    seconds: float | None


class Heads(dict[bytes, Head | None]):
    """By the bytes before the blank line. None for a request that the ASGI app must answer or refuse."""

    def __init__(self, app: HttpApp, listening_on: str) -> None:
        self._app, self._listening_on = app, listening_on

    def __missing__(self, text: bytes) -> Head | None:
        try:
            head = self._parse(text)
        except Refusal:
            return None
        if head:
            if len(self) >= _HEADS_KEPT:
                self.clear()
            self[text] = head
        return head

    def _parse(self, text: bytes) -> Head | None:
        if not (match := _HEAD.fullmatch(text)):
            return None
        lines = [line.partition(b":") for line in match[2].split(b"\r\n")[1:]]
        headers = {name.lower(): value.strip() for name, _, value in lines}
        length = headers.get(b"content-length", b"")
        if (
            len(headers) < len(lines)
            or not _SPECIAL.isdisjoint(headers)
            or headers.get(b"connection", b"keep-alive").lower() != b"keep-alive"
            or not (length.isdigit() and int(length) <= self._app.front.settings.body_bytes)
            or not (route := route_for(match[1].decode(), headers))
            or not (route.program or route.target in self._app.front.functions)
        ):
            return None
        self._app.access.check(headers, self._listening_on)
        return Head(*route, int(length), timeout_of(headers))
