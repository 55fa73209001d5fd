"""What the front and a worker say to each other: Assignment -> Hello, then Work -> Outcome.

Each message is a length and then MessagePack.
"""

import struct
from typing import Any

import msgspec

from abreast_server.replies import Reply

LENGTH = struct.Struct("<Q")


class AppModule(msgspec.Struct):
    name: str
    file: str


class AppSource(msgspec.Struct):
    modules: list[AppModule]  # the first holds the service
    variable: str | None  # None: the only Service there
    search_path: list[str]
    argv: list[str]


class Assignment(msgspec.Struct):
    app: AppSource | None  # None: run submitted programs
    index: int
    device: str
    threads: int
    request_examples: int
    cache_bytes: int


class FunctionInfo(msgspec.Struct):
    description: str
    request_schema: dict[str, Any]
    result_schema: dict[str, Any]
    example: Any  # a request's body, or None where that would be long
    takes_bytes: bool
    tier: str
    explanation: str
    weights: str  # a digest, which must agree between workers


class Hello(msgspec.Struct):
    functions: dict[str, FunctionInfo] = {}
    error: str | None = None


class Work(msgspec.Struct, array_like=True):
    target: str
    codecs: list[str]
    bodies: list[bytes]
    blob_sizes: dict[str, int]  # by digest; the blobs follow the message, raw and in this order


class Outcome(msgspec.Struct, array_like=True):
    replies: list[Reply]
    examples: int = 0
    errors: dict[str, int] = {}
    tier: str | None = None
    needs: list[str] = []  # blobs that the worker lacks; it has run nothing


def frame(message: msgspec.Struct) -> bytearray:
    buffer = bytearray(LENGTH.size)
    _encoder.encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer


_encoder = msgspec.msgpack.Encoder()
