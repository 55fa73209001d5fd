"""What a served function accepts, read off its example: structure, dtypes and ranks, never sizes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from abreast.wire.arrays import Array, dtype_name, is_array
from abreast.wire.parts import Column
from abreast_engine.programs.nests import arguments_of

_Float = float | Literal["NaN", "Infinity", "-Infinity"]
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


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

    def json_schema(self) -> dict[str, Any]:
        raise NotImplementedError


class ArrayField(Field):
    def __init__(self, example: Any) -> None:
        self.stackable = isinstance(example, torch.Tensor)
        self._scalar = isinstance(example, np.generic)
        self._dtype: torch.dtype = getattr(torch, dtype_name(example))
        self._rank: int = example.ndim
        self._exact = not (self._dtype.is_floating_point or self._dtype.is_complex)
        self._item = bool if self._dtype is torch.bool else int if self._exact else float
        self._parsed_as = np.dtype(dtype_name(example) if self._exact else np.float64)
        self._wanted = f"{dtype_name(example)} of rank {self._rank}"
        lists: Any = _Float if self._item is float else self._item
        for _ in range(self._rank):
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

    def json_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": _JSON_TYPES[self._item]}
        for _ in range(self._rank):
            schema = {"type": "array", "items": schema}
        return {**schema, "description": self._wanted}

    def _parse(self, rows: list[Any], where: str) -> torch.Tensor:
        try:
            array = np.array(msgspec.convert(rows, self._lists), self._parsed_as)
        except (msgspec.ValidationError, OverflowError) as error:
            raise BadInput(f"{where} must be {self._wanted}: {str(error).replace('$[0]', where)}") from None
        except ValueError:
            raise BadInput(f"{where} must be {self._wanted}, but its rows differ in length") from None
        # An empty list cannot show its inner dims.
        return torch.from_numpy(array.reshape(array.shape + (0,) * (self._rank + 1 - array.ndim)))

    def _cast(self, rows: torch.Tensor, where: str) -> torch.Tensor:
        if rows.ndim != self._rank + 1:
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
        if isinstance(value, torch.Tensor) and value.ndim == 0:
            value = value.item()
        try:
            return (
                float(msgspec.convert(value, _Float))
                if self.kind is float
                else msgspec.convert(value, self.kind)
            )
        except msgspec.ValidationError as error:
            raise BadInput(f"{where} must be {self.kind.__name__}: {error}") from None

    def json_schema(self) -> dict[str, Any]:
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

    def json_schema(self) -> dict[str, Any]:
        properties = {str(key): field.json_schema() for key, field in self.fields.items()}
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
        self._kind, self._fields = kind, fields
        alike = all(field.json_schema() == fields[0].json_schema() for field in fields)
        self._any_length = kind is list and alike and bool(fields)
        self.stackable = all(field.stackable for field in fields)

    def conform(self, value: Any, where: str) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim and self._any_length:
            value = list(value)
        if not isinstance(value, list | tuple) or not (self._any_length or len(value) == len(self._fields)):
            raise BadInput(
                f"{where} must be a list" + ("" if self._any_length else f" of {len(self._fields)}")
            )
        fields = self._fields[:1] * len(value) if self._any_length else self._fields
        items = [field.conform(value[n], f"{where}[{n}]") for n, field in enumerate(fields)]
        return self._kind._make(items) if hasattr(self._kind, "_make") else self._kind(items)

    def json_schema(self) -> dict[str, Any]:
        if self._any_length:
            return {"type": "array", "items": self._fields[0].json_schema()}
        items = [field.json_schema() for field in self._fields]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


def field_for(example: Any) -> Field:
    if is_array(example):
        return ArrayField(example)
    if type(example) in (*_JSON_TYPES, bytes):
        return PlainField(type(example))
    if isinstance(example, Mapping):
        return DictField({key: field_for(child) for key, child in example.items()})
    if isinstance(example, tuple | list):
        return SequenceField(type(example), [field_for(child) for child in example])
    raise TypeError(
        f"an example or result cannot hold a {type(example).__name__}: use tensors, arrays, numbers, text, "
        "bytes and None, in tuples, lists and dicts, and convert with preprocess= or postprocess="
    )


class Schema:
    """The parameters of `fn`, by name."""

    def __init__(self, fn: Callable[..., Any], example: Any) -> None:
        arguments = arguments_of(example)
        self.names = _parameter_names(fn, len(arguments))
        self.parameters = DictField(dict(zip(self.names, map(field_for, arguments), strict=True)))
        self.takes_bytes = [type(argument) for argument in arguments] == [bytes]

    def conform(self, example: Any) -> tuple[Any, ...]:
        arguments = arguments_of(example)
        if len(arguments) != len(self.names):
            raise BadInput(
                f"an example must be a tuple of ({', '.join(self.names)}), not {len(arguments)} values"
            )
        fields = self.parameters.fields.items()
        return tuple(
            field.conform(value, name) for (name, field), value in zip(fields, arguments, strict=True)
        )


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(
            fn.forward if isinstance(fn, torch.nn.Module) else fn
        ).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    except ValueError:  # a built-in
        names = []
    return names[:count] if len(names) >= count else ["x"] if count == 1 else [f"x{n}" for n in range(count)]
