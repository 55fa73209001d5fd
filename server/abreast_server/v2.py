"""What the front and the workers share of the Open Inference Protocol."""

import struct

VERSION = "1"  # a function has no other
LENGTH_HEADER = "inference-header-content-length"

_HEAD = struct.Struct("<101pQ")  # what a worker needs of the URL and headers


def wrap(name: str, json_length: int, body: bytes) -> bytes:
    return _HEAD.pack(name.encode(), json_length) + body


def unwrap(wrapped: bytes) -> tuple[str, memoryview, memoryview]:
    """The function's name, the request's JSON, and its binary data."""
    name, json_length = _HEAD.unpack_from(wrapped)
    body = memoryview(wrapped)[_HEAD.size :]
    return name.decode(), body[:json_length], body[json_length:]
