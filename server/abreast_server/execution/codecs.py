"""Request bodies to examples, and outcomes to replies. A codec is made for one batch, and sees it whole."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from abreast.wire import parts as wire
from abreast.wire.arrays import Array, is_array
from abreast.wire.nests import Node
from abreast.wire.parts import Failure, Part, Rows
from abreast_server.execution.schema import Schema
from abreast_server.replies import Reply, error_reply

_decode_json = msgspec.json.Decoder().decode
_encode_json = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Limits:
    request_examples: int


class Codec(Protocol):
    def decode(self, bodies: list[bytes]) -> list[Part]:
        """The examples of all the bodies, in order. A body that cannot be read becomes one Failure."""

    def encode(self, outcomes: list[Part]) -> list[Reply]:
        """One reply per body, from one outcome per entry that `decode` gave."""


class JsonCodec:
    """One example per request, keyed by parameter."""

    def __init__(self, schema: Schema | None, limits: Limits) -> None:
        assert schema, "only served functions take JSON"
        self._schema = schema
        self._keys = set(schema.names)

    def decode(self, bodies: list[bytes]) -> list[Part]:
        names = self._schema.names
        layout = Node("tuple", [None] * len(names))
        requests = list(map(self._read, bodies))
        if Failure not in map(type, requests):
            return [Rows(len(requests), layout, [[each[name] for each in requests] for name in names])]
        return wire.merge(
            each if type(each) is Failure else Rows(1, layout, [[each[name]] for name in names])
            for each in requests
        )

    def encode(self, outcomes: list[Part]) -> list[Reply]:
        return list(map(_json_reply, wire.unpack(outcomes, _as_lists)))

    def _read(self, body: bytes) -> Any:
        try:
            request = _decode_json(body)
        except (ValueError, RecursionError) as error:
            hint = (
                '; write NaN and Infinity in quotes, as "NaN"'
                if b"NaN" in body or b"Infinity" in body
                else ""
            )
            return Failure("bad_request", f"the body is not JSON: {error}{hint}")
        if type(request) is not dict or request.keys() != self._keys:
            found = f"the keys {list(request)!r:.200}" if type(request) is dict else "no keys"
            return Failure(
                "bad_input", f"the body must be an object with the keys {self._schema.names}; it has {found}"
            )
        return request


class UntypedCodec(JsonCodec):
    """A body that does not claim to be JSON: the argument itself, where that is bytes."""

    def _read(self, body: bytes) -> Any:
        return {self._schema.names[0]: body} if self._schema.takes_bytes else super()._read(body)


class BinaryCodec:
    """Many examples per request, stacked."""

    def __init__(self, schema: Schema | None, limits: Limits) -> None:
        self._limits = limits
        self._requests: list[list[Part] | Failure] = []

    def decode(self, bodies: list[bytes]) -> list[Part]:
        self._requests = list(map(self._read, bodies))
        parts: list[Part] = []
        for each in self._requests:
            parts += [each] if isinstance(each, Failure) else each
        return wire.merge(parts)

    def encode(self, outcomes: list[Part]) -> list[Reply]:
        counts = [1 if isinstance(each, Failure) else wire.total(each) for each in self._requests]
        return [
            error_reply(each.code, each.message)
            if isinstance(each, Failure)
            else Reply(wire.encode(piece), binary=True)
            for each, piece in zip(self._requests, wire.cut(outcomes, counts), strict=True)
        ]

    def _read(self, body: bytes) -> list[Part] | Failure:
        try:
            parts = wire.decode(body)
        except ValueError as error:
            return Failure("bad_request", f"the body is not a list of rows: {error!s:.500}")
        if Failure in map(type, parts):
            return Failure("bad_request", "a request holds rows only")
        if (count := wire.total(parts)) > self._limits.request_examples:
            return Failure("too_large", f"{count} examples pass the limit of {self._limits.request_examples}")
        return parts


CODECS: dict[str, Callable[[Schema | None, Limits], Codec]] = {
    "json": JsonCodec,
    "untyped": UntypedCodec,
    "binary": BinaryCodec,
}


def jsonable(value: Any) -> Any:
    """Arrays become lists, a complex number a pair, and what JSON cannot write a string."""
    if is_array(value):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, complex):
        value = [value.real, value.imag]
    if isinstance(value, Mapping):
        return {key: jsonable(child) for key, child in value.items()}
    return list(map(jsonable, value)) if isinstance(value, list | tuple) else value


def _as_lists(column: Array) -> list[Any]:
    array = column.numpy()
    rows: list[Any] = jsonable(array) if array.dtype.kind == "c" else array.tolist()
    return rows


def _json_reply(outcome: Any) -> Reply:
    if type(outcome) is Failure:
        details = {"type": outcome.type} if outcome.code == "function_error" else {}
        return error_reply(outcome.code, outcome.message, **details)
    body = _encode_json({"result": outcome})
    if b"null" in body:  # which is also how the encoder writes NaN and infinity
        body = _encode_json({"result": jsonable(outcome)})
    return Reply(body)
