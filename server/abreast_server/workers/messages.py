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
    reply_bytes: int
    program_bytes: int
    body_bytes: int = 0


class FunctionInfo(msgspec.Struct):
    description: str
    request_schema: dict[str, Any]
    result_schema: dict[str, Any]
    example: bytes  # a request's body
    tensors: dict[str, Any]  # the inputs and outputs, for the Open Inference Protocol
    takes_bytes: bool
    tier: str
    explanation: str
    weights: str  # a digest, which must agree between workers


class Hello(msgspec.Struct):
    functions: dict[str, FunctionInfo] = {}
    error: str | None = None
    gpus: int = 0  # on its machine


class Pieces:
    """A body as it arrived. Joining a long one would be one more copy of it."""

    def __init__(self, pieces: list[bytes], size: int) -> None:
        self.pieces, self.size = pieces, size

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)


class Work(msgspec.Struct, array_like=True):
    """A new batch, or the next slice of the paused one that has this id."""

    id: int
    target: str
    codecs: list[str]
    bodies: list[bytes]  # a sender may put Pieces here
    suspect: bool = False  # pause before the first example, if there are several
    # If set, each slice is one example, and those at these places fail unrun, with this code and message.
    culprits: dict[int, tuple[str, str]] | None = None
    blobs: dict[str, str] = {}  # files, by digest
    abandoned: bool = False  # forget the paused batch, if there is one, and run nothing
    on_tray: list[int] = []  # if the bodies lie end to end in shared memory instead: their sizes


class Outcome(msgspec.Struct, array_like=True):
    replies: list[Reply]
    examples: int = 0
    errors: dict[str, int] = {}
    tier: str | None = None
    needs: list[str] = []  # blobs that the worker lacks; it has run nothing
    progress: int | None = None  # examples run so far, if the batch is now paused; it has no replies yet
    traces: list[str] = []  # for the log


def frame(message: msgspec.Struct) -> bytearray:
    buffer = bytearray(LENGTH.size)
    _encoder.encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer


_encoder = msgspec.msgpack.Encoder(enc_hook=bytes)
encode = _encoder.encode
