"""JSON as Abreast reads and writes it, over HTTP and in files."""

import codecs
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from abreast.wire.arrays import Array, is_array
from abreast.wire.parts import Failure

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def parse(text: bytes, what: str) -> Any:
    """The value, or a Failure that calls the text `what`."""
    try:
        return _decode(text.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeError) or b"\0" in text:
            return Failure("bad_request", f"{what} is not UTF-8 text: save it as UTF-8")
        hint = '; write NaN and Infinity in quotes, as "NaN"' if b"NaN" in text or b"Infinity" in text else ""
        return Failure("bad_request", f"{what} is not JSON: {error}{hint}")


def encode(value: Any) -> bytes:
    text = _encode(value)
    # The encoder writes NaN and infinity as null too.
    return _encode(jsonable(value)) if b"null" in text else text


def jsonable(value: Any) -> Any:
    """Arrays become lists, a complex number a pair, and what JSON cannot write a string."""
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, Mapping):
        return {key: jsonable(child) for key, child in value.items()}
    if isinstance(value, complex):
        return jsonable([value.real, value.imag])
    return jsonable(value.tolist()) if is_array(value) else value


def as_lists(column: Array) -> list[Any]:
    """One value per row, for `encode`."""
    array = column.numpy()
    rows: list[Any] = jsonable(array) if array.dtype.kind == "c" else array.tolist()
    return rows


def error_details(failure: Failure) -> dict[str, Any]:
    return {"type": failure.type} if failure.code == "function_error" else {}
