"""A function's arguments and results as the named tensors of the Open Inference Protocol."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from abreast.wire.arrays import MAX_RANK, Array, dtype_name
from abreast.wire.nests import Layout, Node
from abreast.wire.parts import Column, Failure
from abreast_server import json_text
from abreast_server.execution.fields import ArrayField, DictField, Field, PlainField, SequenceField, item_type

DTYPES = {
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
}
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_PLAIN = {bool: "bool", int: "int64", float: "float64", str: "text", bytes: "bytes"}
_LENGTH = struct.Struct("<I")  # before each element of binary BYTES


@dataclass(frozen=True)
class Slot:
    """One tensor. What has no tensor form, such as a pydantic model, travels as JSON in BYTES."""

    path: tuple[Any, ...]  # keys and positions, from the top of the nest
    holds: str  # a dtype, "text", "bytes" or "json"
    rank: int  # of one example

    @property
    def name(self) -> str:
        named = self.path and isinstance(self.path[0], str)
        return ".".join(map(str, self.path if named else ("result", *self.path)))

    @property
    def datatype(self) -> str:
        return _DATATYPES.get(self.holds, "BYTES")

    def metadata(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": [-1] * (self.rank + 1)}


def slots_of(field: Field, slots: list[Slot], path: tuple[Any, ...] = ()) -> Layout:
    """Appends the slots, and returns the layout in which they are the leaves."""
    if isinstance(field, DictField):
        children = [slots_of(child, slots, (*path, key)) for key, child in field.fields.items()]
        return Node("dict", children, list(field.fields))
    if isinstance(field, SequenceField) and not field.any_length:
        return Node("tuple", [slots_of(child, slots, (*path, n)) for n, child in enumerate(field.fields)])
    slots.append(Slot(path, *(_form(field) or ("json", 0))))
    return None


def result_slots(field: Field) -> list[Slot]:
    slots: list[Slot] = []
    slots_of(field, slots)
    return [Slot(each.path, "float32", each.rank) if each.holds == "bfloat16" else each for each in slots]


def _form(field: Field) -> tuple[str, int] | None:
    if isinstance(field, ArrayField) and field.dtype in _DATATYPES:
        return field.dtype, field.rank
    if isinstance(field, PlainField) and field.kind in _PLAIN:
        return _PLAIN[field.kind], 0
    if isinstance(field, SequenceField) and field.any_length and (item := _form(field.fields[0])):
        return item[0], item[1] + 1
    return None


def read_column(slot: Slot, datatype: str, shape: tuple[int, ...], data: memoryview | list[Any]) -> Column:
    """From binary or JSON data. Raises ValueError."""
    if datatype != "BYTES" and datatype not in DTYPES:
        raise ValueError(f"{datatype[:40]!r} is not a datatype")
    if (datatype == "BYTES") != (slot.datatype == "BYTES"):
        raise ValueError(f"it must be {slot.datatype}, not {datatype}")
    if slot.rank == 0 and shape[1:] == (1,):  # as Triton's models take one value per example
        shape = shape[:1]
    if len(shape) != slot.rank + 1:
        raise ValueError(f"it must have {slot.rank + 1} dims, the first for examples, not {list(shape)}")
    if isinstance(data, memoryview) and datatype != "BYTES":
        return Array(DTYPES[datatype], shape, data)
    elements = list(_unframed(data)) if isinstance(data, memoryview) else _flat(data)
    if len(elements) != math.prod(shape) or (datatype == "BYTES" and 0 in shape[2:]):
        raise ValueError(f"{len(elements)} elements do not make the shape {list(shape)}")
    if datatype == "BYTES":
        if not isinstance(data, memoryview):
            elements = [text.encode() for text in msgspec.convert(elements, list[str])]
        values = np.fromiter((_element(slot, each) for each in elements), object, len(elements))
        rows: list[Any] = values.reshape(shape).tolist()
        return rows
    dtype = np.dtype("float32" if datatype == "BF16" else DTYPES[datatype])
    kind: Any = list
    with np.errstate(over="ignore"):
        return Array.of(
            np.array(msgspec.convert(elements, kind[item_type(dtype.name)]), dtype).reshape(shape)
        )


def _flat(data: list[Any]) -> list[Any]:
    for _ in range(MAX_RANK):
        if set(map(type, data)) != {list}:
            break
        data = list(itertools.chain.from_iterable(data))
    return data


def _unframed(data: memoryview) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        size = int.from_bytes(data[start : start + _LENGTH.size], "little")
        start += _LENGTH.size + size
        if start > len(data):
            raise ValueError("a BYTES element runs past the end of its data")
        yield bytes(data[start - size : start])


def _element(slot: Slot, element: bytes) -> Any:
    if slot.holds != "json":
        return element.decode() if slot.holds == "text" else element
    if type(value := json_text.parse(element, "an element")) is Failure:
        raise ValueError(value.message)
    return value


def gather(slot: Slot, results: Sequence[Any]) -> NDArray[Any]:
    """The slot's value in each result, stacked; BYTES as objects. Raises ValueError."""
    try:
        for key in slot.path:
            results = [result[key] for result in results]
    except (LookupError, TypeError):
        raise ValueError("a result lacks it, unlike the result of the function's example") from None
    if slot.holds == "json":
        return np.array([json_text.encode(json_text.jsonable(each)) for each in results], object)
    try:
        stacked = np.array(results, object if slot.datatype == "BYTES" else None)
    except ValueError:
        stacked = None
    if stacked is None or (stacked.dtype == object and list in map(type, stacked.flat)):
        raise ValueError("its shape differs between examples: send those in separate requests")
    if slot.datatype == "BYTES":
        fits = set(map(type, stacked.flat)) <= {str, bytes}
    else:
        fits = stacked.dtype.name in _DATATYPES
    if not fits:
        raise ValueError(f"a result holds there what is not {slot.datatype}")
    return stacked if stacked.size or slot.datatype == "BYTES" else stacked.astype(slot.holds)


def datatype_of(stacked: NDArray[Any]) -> str:
    return "BYTES" if stacked.dtype == object else _DATATYPES[dtype_name(stacked)]


def binary_data(stacked: NDArray[Any]) -> bytes:
    if stacked.dtype != object:
        return stacked.tobytes()
    elements = (each.encode() if isinstance(each, str) else each for each in stacked.flat)
    return b"".join(_LENGTH.pack(len(each)) + each for each in elements)


def json_data(stacked: NDArray[Any]) -> list[Any]:
    if stacked.dtype != object:
        return list(stacked.ravel().tolist())
    try:
        return [each if isinstance(each, str) else each.decode() for each in stacked.flat]
    except UnicodeDecodeError:
        raise ValueError("its bytes are not UTF-8 text: ask for it as binary data") from None
