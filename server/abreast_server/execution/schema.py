"""What a served function accepts and returns, read off its example: structure, dtypes and ranks."""

import contextlib
import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch

from abreast_engine.programs.nests import arguments_of
from abreast_server.execution.fields import BadInput, DictField, Field, ModelField, field_for, is_model


class Schema:
    """The parameters of `fn`, by name."""

    result: Field  # known once the function has run

    def __init__(self, fn: Callable[..., Any], example: Any) -> None:
        fn = fn.forward if isinstance(fn, torch.nn.Module) else fn
        arguments, hints = arguments_of(example), _type_hints(fn)
        self.names = _parameter_names(fn, len(arguments))
        self.example = tuple(
            hints[name].model_validate(argument) if is_model(hints.get(name)) else argument
            for name, argument in zip(self.names, arguments, strict=True)
        )
        fields = list(map(field_for, self.example))
        self.parameters = DictField(dict(zip(self.names, fields, strict=True)))
        self.takes_bytes = list(map(type, self.example)) == [bytes]
        self.takes_a_model = list(map(type, fields)) == [ModelField]
        self._takes_a_named_tuple = len(arguments) == 1 and hasattr(arguments[0], "_make")

    def conform(self, example: Any) -> tuple[Any, ...]:
        arguments = arguments_of(example)
        if self._takes_a_named_tuple and len(arguments) > 1:
            arguments = (arguments,)  # it has travelled as a plain tuple
        if len(arguments) != len(self.names):
            raise BadInput(
                f"the function takes ({', '.join(self.names)}), but the example gives {len(arguments)} "
                "arguments: a tuple is the argument list, and anything else is a single argument"
            )
        fields = self.parameters.fields.items()
        return tuple(
            [field.conform(value, name) for (name, field), value in zip(fields, arguments, strict=True)]
        )


def json_schema_of(field: Field) -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    schema = field.json_schema(definitions)
    return {**schema, "$defs": definitions} if definitions else schema


def _type_hints(fn: Callable[..., Any]) -> dict[str, Any]:
    with contextlib.suppress(NameError, TypeError):  # a name that only a type checker sees, or no function
        return typing.get_type_hints(fn)
    return {}


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    except ValueError:  # a built-in
        names = []
    return names[:count] if len(names) >= count else ["x"] if count == 1 else [f"x{n}" for n in range(count)]
