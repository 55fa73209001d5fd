"""Request bodies to examples, and outcomes to replies. A codec is made for one batch, and sees it whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from abreast.wire import parts as wire
from abreast.wire.nests import Node
from abreast.wire.parts import Failure, Part, Rows
from abreast_server import json_text
from abreast_server.execution.schema import Schema
from abreast_server.execution.v2_codec import V2Codec
from abreast_server.replies import Reply, error_reply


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
        return list(map(_json_reply, wire.unpack(outcomes, json_text.as_lists)))

    def _read(self, body: bytes) -> Any:
        request = json_text.parse(body, "the body")
        if type(request) is Failure:
            return request
        if self._schema.takes_a_model and not self._wraps_a_model(request):
            return {self._schema.names[0]: request}  # the model itself, as FastAPI takes it
        if type(request) is not dict or request.keys() != self._keys:
            found = f"the keys {list(request)!r:.200}" if type(request) is dict else "no keys"
            return Failure(
                "bad_input", f"the body must be an object with the keys {self._schema.names}; it has {found}"
            )
        return request

    def _wraps_a_model(self, request: Any) -> bool:
        keyed = type(request) is dict and request.keys() == self._keys
        return keyed and type(request[self._schema.names[0]]) in (dict, list)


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


def _v2_codec(schema: Schema | None, limits: Limits) -> Codec:
    assert schema, "only served functions answer the Open Inference Protocol"
    return V2Codec(schema, limits.request_examples)


CODECS: dict[str, Callable[[Schema | None, Limits], Codec]] = {
    "json": JsonCodec,
    "untyped": UntypedCodec,
    "binary": BinaryCodec,
    "v2": _v2_codec,
}


def _json_reply(outcome: Any) -> Reply:
    if type(outcome) is Failure:
        return error_reply(outcome.code, outcome.message, **json_text.error_details(outcome))
    return Reply(json_text.encode({"result": outcome}))
