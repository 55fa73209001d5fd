"""The places in an example. Each takes a caller's value to what the function expects, or refuses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from abreast.wire.arrays import MAX_RANK, Array, dtype_name, is_array
from abreast.wire.parts import Column

_Float = float | Literal["NaN", "Infinity", "-Infinity"]
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_LARGEST_EXACT = 2**53  # past it, a float may have been rounded from another integer
_MOST_PROBLEMS = 5

Definitions = dict[str, Any]  # the schemas that "#/$defs/..." refers to


class BadInput(ValueError):
    """A caller's value does not fit the function's example."""


@dataclass(slots=True)
class Stacked:
    """Many examples' values for one leaf."""

    column: Column


class Field:
    """One place in an example."""

    stackable = False  # whether every leaf below is a tensor

    def conform(self, value: Any, where: str) -> Any:
        """The value as the function expects it, or BadInput."""
        raise NotImplementedError

    def json_schema(self, definitions: Definitions) -> dict[str, Any]:
        raise NotImplementedError


class ArrayField(Field):
    def __init__(self, example: Any) -> None:
        self.stackable = isinstance(example, torch.Tensor)
        self._scalar = isinstance(example, np.generic)
        self.dtype = dtype_name(example)
        self._dtype: torch.dtype = getattr(torch, self.dtype)
        self.rank: int = example.ndim
        self._exact = not (self._dtype.is_floating_point or self._dtype.is_complex)
        self._parsed_as = np.dtype(self.dtype if self._exact else np.float64)
        self._wanted = f"{self.dtype} of rank {self.rank}"
        lists: Any = item_type(self.dtype)
        for _ in range(self.rank):
            lists = list[lists]
        self._lists: Any = list[lists]

    def conform(self, value: Any, where: str) -> Any:
        if isinstance(value, Stacked) and self.stackable:
            column = value.column
            return self._cast(
                column.tensor() if isinstance(column, Array) else self._parse(column, where), where
            )
        rows = value[None] if isinstance(value, torch.Tensor) else self._parse([value], where)
        tensor = self._cast(rows, where)[0]
        return tensor if self.stackable else tensor.numpy()[()] if self._scalar else tensor.numpy()

    def json_schema(self, definitions: Definitions) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": _JSON_TYPES.get(item_type(self.dtype), "number")}
        for _ in range(self.rank):
            schema = {"type": "array", "items": schema}
        return {**schema, "description": self._wanted}

    def _parse(self, rows: list[Any], where: str) -> torch.Tensor:
        try:
            array = np.array(_convert(rows, self._lists), self._parsed_as)
        except (msgspec.ValidationError, OverflowError) as error:
            raise BadInput(f"{where} must be {self._wanted}: {str(error).replace('$[0]', where)}") from None
        except ValueError:
            raise BadInput(f"{where} must be {self._wanted}, but its rows differ in length") from None
        # An empty list cannot show its inner dims.
        return torch.from_numpy(array.reshape(array.shape + (0,) * (self.rank + 1 - array.ndim)))

    def _cast(self, rows: torch.Tensor, where: str) -> torch.Tensor:
        if rows.ndim != self.rank + 1:
            raise BadInput(f"{where} must be {self._wanted}, but its shape is {list(rows.shape[1:])}")
        if rows.dtype == self._dtype:
            return rows
        if not torch.can_cast(rows.dtype, self._dtype):
            raise BadInput(f"{where} must be {self._wanted}, but it is {dtype_name(rows)}")
        cast = rows.to(self._dtype)
        if self._exact and not np.array_equal(cast.numpy(), rows.numpy()):
            raise BadInput(f"{where} must be {self._wanted}, but a value is out of that range")
        return cast


class PlainField(Field):
    def __init__(self, kind: type) -> None:
        self.kind = kind

    def conform(self, value: Any, where: str) -> Any:
        if type(value) is self.kind:
            return value
        if isinstance(value, torch.Tensor) and value.ndim == 0:
            value = value.item()
        try:
            return float(_convert(value, _Float)) if self.kind is float else _convert(value, self.kind)
        except msgspec.ValidationError as error:
            raise BadInput(f"{where} must be {self.kind.__name__}: {error}") from None

    def json_schema(self, definitions: Definitions) -> dict[str, Any]:
        return (
            {"type": _JSON_TYPES[self.kind]}
            if self.kind is not bytes
            else {"type": "string", "format": "byte"}
        )


class DictField(Field):
    def __init__(self, fields: dict[Any, Field]) -> None:
        self.fields = fields
        self.stackable = all(field.stackable for field in fields.values())

    def conform(self, value: Any, where: str) -> Any:
        given = {str(key): child for key, child in value.items()} if isinstance(value, dict) else None
        if given is None or given.keys() != set(map(str, self.fields)):
            raise BadInput(f"{where} must be an object with exactly the keys {list(self.fields)}")
        return {key: field.conform(given[str(key)], f"{where}.{key}") for key, field in self.fields.items()}

    def json_schema(self, definitions: Definitions) -> dict[str, Any]:
        properties = {str(key): field.json_schema(definitions) for key, field in self.fields.items()}
        required = list(properties)
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }


class SequenceField(Field):
    """A tuple has its example's length. So has a list, unless its items are alike: then it has any."""

    def __init__(self, kind: type, fields: list[Field]) -> None:
        self._kind, self.fields = kind, fields
        alike = all(field.json_schema({}) == fields[0].json_schema({}) for field in fields)
        self.any_length = kind is list and alike and bool(fields)
        self.stackable = all(field.stackable for field in fields)

    def conform(self, value: Any, where: str) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim and self.any_length:
            value = list(value)
        if not isinstance(value, list | tuple) or not (self.any_length or len(value) == len(self.fields)):
            raise BadInput(f"{where} must be a list" + ("" if self.any_length else f" of {len(self.fields)}"))
        fields = self.fields[:1] * len(value) if self.any_length else self.fields
        items = [field.conform(value[n], f"{where}[{n}]") for n, field in enumerate(fields)]
        return self._kind._make(items) if hasattr(self._kind, "_make") else self._kind(items)

    def json_schema(self, definitions: Definitions) -> dict[str, Any]:
        if self.any_length:
            return {"type": "array", "items": self.fields[0].json_schema(definitions)}
        items = [field.json_schema(definitions) for field in self.fields]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


class ModelField(Field):
    """A pydantic model, which checks callers' values itself."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def conform(self, value: Any, where: str) -> Any:
        from pydantic import ValidationError  # a worker whose app has no model never loads pydantic

        try:
            return self._model.model_validate(value)
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, (where, *each['loc'])))}: {each['msg']}"
                for each in error.errors()[:_MOST_PROBLEMS]
            ]
            raise BadInput("; ".join(problems)) from None

    def json_schema(self, definitions: Definitions) -> dict[str, Any]:
        schema: dict[str, Any] = self._model.model_json_schema()
        definitions |= schema.pop("$defs", {})
        return schema


def is_model(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_validate")


def item_type(dtype: str) -> Any:
    """What JSON may hold for one element."""
    return bool if dtype == "bool" else int if "int" in dtype else _Float


def _convert(value: Any, kind: Any) -> Any:
    """As in JSON Schema, 2.0 is an integer."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if "got `float`" not in str(error):
            raise
    return msgspec.convert(_whole(value, MAX_RANK), kind)


def _whole(value: Any, depth: int) -> Any:
    if type(value) is list and depth:
        return [_whole(item, depth - 1) for item in value]
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < _LARGEST_EXACT else value
    )


def field_for(example: Any) -> Field:
    if is_array(example):
        return ArrayField(example)
    if type(example) in (*_JSON_TYPES, bytes):
        return PlainField(type(example))
    if is_model(type(example)):
        return ModelField(type(example))
    if isinstance(example, Mapping):
        return DictField({key: field_for(child) for key, child in example.items()})
    if isinstance(example, tuple | list):
        return SequenceField(type(example), [field_for(child) for child in example])
    raise TypeError(
        f"an example or result cannot hold a {type(example).__name__}: use tensors, arrays, numbers, text, "
        "bytes, None and pydantic models, in tuples, lists and dicts, or convert with preprocess= or "
        "postprocess="
    )
