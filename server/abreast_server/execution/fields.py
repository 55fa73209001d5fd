"""The places in an example. Each takes a caller's value to what the function expects, or refuses it."""

import cmath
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
        self._parsed_as = np.dtype(
            self.dtype if self._exact else complex if self._dtype.is_complex else float
        )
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
        if not isinstance(tensor := value, torch.Tensor):
            tensor = self._cast(self._parse([value], where), where)[0]
        elif value.dtype is not self._dtype or value.ndim != self.rank:
            tensor = self._cast(value[None], where)[0]
        return tensor if self.stackable else tensor.numpy()[()] if self._scalar else tensor.numpy()

    def json_schema(self, definitions: Definitions) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": _JSON_TYPES.get(item_type(self.dtype), "number")}
        if self._dtype.is_complex:
            schema = {"anyOf": [schema, {"type": "array", "items": schema, "minItems": 2, "maxItems": 2}]}
        for _ in range(self.rank):
            schema = {"type": "array", "items": schema}
        return {**schema, "description": self._wanted}

    def _parse(self, rows: list[Any], where: str) -> torch.Tensor:
        try:
            items = _convert(rows, self._lists)
            array = np.array(_complex(items) if self._dtype.is_complex else items, self._parsed_as)
        except (msgspec.ValidationError, OverflowError) as error:
            raise BadInput(
                f"{where} must be {self._wanted}: {_reason(error).replace('$[0]', where)}"
            ) from None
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
        if not np.array_equal(cast.numpy(), rows.numpy()) if self._exact else _overflowed(rows, cast):
            raise BadInput(f"{where} must be {self._wanted}, but a value is out of that range")
        return cast


class PlainField(Field):
    def __init__(self, kind: type) -> None:
        self.kind = kind

    def conform(self, value: Any, where: str) -> Any:
        if type(value) is self.kind:
            return value
        try:
            return float(_convert(value, _Float)) if self.kind is float else _convert(value, self.kind)
        except msgspec.ValidationError as error:
            raise BadInput(f"{where} must be {self.kind.__name__}: {_reason(error)}") from None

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
        self._keys = {str(key): key for key in fields}  # as JSON spells them

    def conform(self, value: Any, where: str) -> Any:
        if not isinstance(value, dict) or value.keys() != self.fields.keys():
            if not isinstance(value, dict) or set(map(str, value)) != self._keys.keys():
                raise BadInput(f"{where} must be an object with exactly the keys {list(self.fields)}")
            value = {self._keys[str(key)]: child for key, child in value.items()}
        return {key: field.conform(value[key], f"{where}.{key}") for key, field in self.fields.items()}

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
        self._plain = {fields[0].kind} if self.any_length and isinstance(fields[0], PlainField) else None

    def conform(self, value: Any, where: str) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim and self.any_length:
            value = value.tolist() if self._plain else list(value)
        if not isinstance(value, (list, tuple)) or not (self.any_length or len(value) == len(self.fields)):
            raise BadInput(f"{where} must be a list" + ("" if self.any_length else f" of {len(self.fields)}"))
        if self._plain and self._plain.issuperset(map(type, value)):
            return list(value)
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
    if dtype.startswith("complex"):
        return _Float | tuple[_Float, _Float]
    return bool if dtype == "bool" else int if "int" in dtype else _Float


def _reason(error: Exception) -> str:
    """The strings that spell NaN and infinity are no part of what went wrong."""
    reason = str(error).replace("`float | str", "`float")
    return reason.replace("Invalid enum value", "Expected a number, got the text")


def _complex(items: Any) -> Any:
    if type(items) is list:
        return list(map(_complex, items))
    return complex(*map(float, items)) if type(items) is tuple else float(items)


def _overflowed(rows: torch.Tensor, cast: torch.Tensor) -> bool:
    """The sum is a quick first look. Torch has no arithmetic for 8-bit floats."""
    if cast.itemsize == 1 or cmath.isfinite(cast.sum().item()):
        return False
    return bool((cast.isinf() & ~rows.isinf()).any())


def _convert(value: Any, kind: Any) -> Any:
    """As in JSON Schema, 2.0 is an integer. A tensor within a list stands for its elements."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if "got `float`" not in str(error) and "got `Tensor`" not in str(error):
            raise
        return msgspec.convert(_plain(value, MAX_RANK, "Expected `int`" in str(error)), kind)


def _plain(value: Any, depth: int, integers: bool) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if type(value) in (list, tuple) and depth:
        return [_plain(item, depth - 1, integers) for item in value]
    whole = type(value) is float and value.is_integer() and abs(value) < _LARGEST_EXACT
    return int(value) if whole and integers else value


def field_for(example: Any) -> Field:
    if is_array(example):
        return ArrayField(example)
    if type(example) in (*_JSON_TYPES, bytes):
        return PlainField(type(example))
    if isinstance(example, np.ndarray | np.generic) and example.dtype.kind in "USO":
        return field_for(example.tolist())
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
