"""Inference requests and replies of the Open Inference Protocol, with Triton's binary tensor extension."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from abreast.wire import parts as wire
from abreast.wire.arrays import MAX_RANK
from abreast.wire.nests import Node
from abreast.wire.parts import Column, Failure, Part, Rows
from abreast_server import json_text, v2
from abreast_server.execution import v2_tensors as tensors
from abreast_server.execution.schema import Schema
from abreast_server.execution.v2_tensors import Slot
from abreast_server.replies import Refusal, Reply

_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class _Parameters(msgspec.Struct, frozen=True):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    # Triton's other extensions. Ignoring these would give a reply that the caller misreads.
    classification: Any = None
    shared_memory_region: Any = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters = _Parameters()


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(min_length=1, max_length=MAX_RANK)]
    data: list[Any] | None = None
    parameters: _Parameters = _Parameters()


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters = _Parameters()


@dataclass
class _Wanted:
    """What a request asks to get back."""

    head: dict[str, str]
    outputs: list[tuple[Slot, bool]]  # and whether as binary data
    count: int


class V2Codec:
    """The first dim of every tensor counts examples. The protocol has one outcome for a whole request."""

    def __init__(self, schema: Schema, request_examples: int) -> None:
        self._request_examples = request_examples
        self._inputs: list[Slot] = []
        parameters = tensors.slots_of(schema.parameters, self._inputs)
        assert parameters is not None
        self._layout = Node("tuple", parameters.children)
        self._outputs = {slot.name: slot for slot in tensors.result_slots(schema.result)}
        self._requests: list[_Wanted | Refusal] = []

    def metadata(self) -> dict[str, Any]:
        return {
            "inputs": [slot.metadata() for slot in self._inputs],
            "outputs": [slot.metadata() for slot in self._outputs.values()],
        }

    def decode(self, bodies: list[bytes]) -> list[Part]:
        parts: list[Part] = []
        for body in bodies:
            try:
                wanted, rows = self._read(body)
            except Refusal as refusal:
                self._requests.append(refusal)
                parts.append(Failure(refusal.code, str(refusal)))
            else:
                self._requests.append(wanted)
                parts.append(rows)
        return wire.merge(parts)

    def encode(self, outcomes: list[Part]) -> list[Reply]:
        counts = [1 if isinstance(each, Refusal) else each.count for each in self._requests]
        replies = []
        for wanted, piece in zip(self._requests, wire.cut(outcomes, counts), strict=True):
            try:
                replies.append(wanted.reply() if isinstance(wanted, Refusal) else _write(wanted, piece))
            except Refusal as refusal:
                replies.append(refusal.reply())
        return replies

    def _read(self, body: bytes) -> tuple[_Wanted, Rows]:
        name, text, binary = v2.unwrap(body)
        request = _parse(text)
        names, given = [slot.name for slot in self._inputs], [each.name for each in request.inputs]
        if sorted(names) != sorted(given):
            raise Refusal("bad_input", f"the inputs must be {names}, but they are {given!r:.200}")
        count, *others = {each.shape[0] for each in request.inputs} or {0}
        if others or not count:
            raise Refusal("bad_input", "the first dim counts examples: one or more, the same in every input")
        if count > self._request_examples:
            raise Refusal("too_large", f"{count} examples pass the limit of {self._request_examples}")
        for tensor in (*request.inputs, *(request.outputs or ())):
            if tensor.parameters.classification or tensor.parameters.shared_memory_region:
                raise Refusal("bad_request", "this server has no classification or shared-memory extension")
        columns: dict[str, Column] = {}
        for each in request.inputs:
            size = each.parameters.binary_data_size
            if (size is None) == (each.data is None) or (size or 0) > len(binary):
                raise Refusal(
                    "bad_request", f"input {each.name!r} needs data, or a binary_data_size within the body"
                )
            data, binary = binary[:size] if each.data is None else each.data, binary[size or 0 :]
            slot = self._inputs[names.index(each.name)]
            try:
                columns[each.name] = tensors.read_column(slot, each.datatype, each.shape, data)
            except (ValueError, OverflowError) as error:
                raise Refusal("bad_input", f"input {each.name!r}: {error}") from None
        if binary:
            raise Refusal("bad_request", f"{len(binary)} bytes of binary data belong to no input")
        head = {"model_name": name, "model_version": v2.VERSION}
        wanted = _Wanted(
            head if request.id is None else {**head, "id": request.id}, self._asked(request), count
        )
        return wanted, Rows(count, self._layout, [columns[name] for name in names])

    def _asked(self, request: _Request) -> list[tuple[Slot, bool]]:
        asked = {}
        for each in request.outputs or map(_Output, self._outputs):
            if each.name not in self._outputs:
                raise Refusal("bad_input", f"the outputs are {list(self._outputs)}, not {each.name[:100]!r}")
            binary = each.parameters.binary_data
            asked[self._outputs[each.name]] = (
                request.parameters.binary_data_output if binary is None else binary
            )
        return list(asked.items())


def _parse(text: memoryview) -> _Request:
    try:
        try:
            return msgspec.json.decode(text, type=_Request)
        except msgspec.DecodeError:  # tritonclient writes NaN and Infinity bare, which JSON forbids
            return msgspec.convert(json.loads(bytes(text)), _Request)
    except (ValueError, RecursionError) as error:
        raise Refusal("bad_request", f"the body is not an inference request: {error!s:.300}") from None


def _write(wanted: _Wanted, outcomes: list[Part]) -> Reply:
    results = wire.unpack(outcomes, lambda column: list(column.numpy()))
    for index, result in enumerate(results):
        if type(result) is Failure:
            raise Refusal(result.code, f"example {index}: {result.message}")
    outputs, buffers = [], []
    for slot, binary in wanted.outputs:
        try:
            stacked = tensors.gather(slot, results)
            output = {"name": slot.name, "datatype": tensors.datatype_of(stacked), "shape": stacked.shape}
            if binary:
                buffers.append(tensors.binary_data(stacked))
                outputs.append({**output, "parameters": {"binary_data_size": len(buffers[-1])}})
            else:
                outputs.append({**output, "data": tensors.json_data(stacked)})
        except ValueError as error:
            raise Refusal("unsendable", f"output {slot.name!r}: {error}") from None
    text = json_text.encode({**wanted.head, "outputs": outputs})
    if not buffers:
        return Reply(text)
    return Reply(b"".join([text, *buffers]), binary=True, headers={v2.LENGTH_HEADER: str(len(text))})
