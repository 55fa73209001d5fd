"""A served function: conform, preprocess, plan, postprocess."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from abreast.wire import parts as wire
from abreast.wire.nests import unflatten
from abreast.wire.parts import Part, Rows
from abreast_engine.planning.plan import Plan
from abreast_engine.programs.nests import arguments_of
from abreast_server.execution.codecs import jsonable
from abreast_server.execution.schema import Schema, Stacked, field_for
from abreast_server.execution.stacking import map_good, run_parts
from abreast_server.service import Declaration
from abreast_server.workers.messages import FunctionInfo

_LONGEST_EXAMPLE = 16 << 10


class ServedFunction:
    def __init__(self, name: str, declared: Declaration, device: str) -> None:
        self._declared = declared
        self.schema = Schema(declared.preprocess or declared.fn, declared.example)
        self._plan = Plan(declared.fn, device=device, tier=declared.tier, follow_weights=False)
        self._weights = self._plan.weights_digest()
        (self._result,) = self._run_conformed([copy.deepcopy(arguments_of(declared.example))])
        if isinstance(self._result, Exception):
            raise RuntimeError(f"{name!r} fails on its own example") from self._result
        self._result_field = field_for(self._result)
        # Stacking would turn Python numbers and NumPy arrays into tensors, which the function could see.
        direct = not (declared.preprocess or declared.postprocess)
        self._stackable = direct and self.schema.parameters.stackable and self._result_field.stackable

    @property
    def tier(self) -> str:
        return self._plan.tier

    def describe(self) -> FunctionInfo:
        fn, example = self._declared.fn, arguments_of(self._declared.example)
        short = len(wire.encode(wire.pack([example]))) <= _LONGEST_EXAMPLE
        return FunctionInfo(
            description=(inspect.getdoc(fn) or "") if inspect.isfunction(fn) else "",
            request_schema=self.schema.parameters.json_schema(),
            result_schema=self._result_field.json_schema(),
            example=jsonable(dict(zip(self.schema.names, example, strict=True))) if short else None,
            takes_bytes=self.schema.takes_bytes,
            tier=self.tier,
            explanation=self._plan.explain(),
            weights=self._weights,
        )

    def run(self, parts: list[Part]) -> list[Part]:
        return run_parts(parts, self._run_stacked, self._run_each)

    def _run_stacked(self, rows: Rows) -> list[Part] | None:
        if not self._stackable or self.tier == "loop":
            return None
        arguments = self.schema.conform(unflatten(rows.layout, map(Stacked, rows.columns)))
        return [wire.pack_stacked(self._plan(*arguments), rows.count)]

    def _run_each(self, examples: list[Any]) -> list[Any]:
        return self._run_conformed(_each(self.schema.conform, examples))

    def _run_conformed(self, values: list[Any]) -> list[Any]:
        preprocess, postprocess = self._declared.preprocess, self._declared.postprocess
        if preprocess:
            values = _each(lambda arguments: preprocess(*arguments), values)
        values = map_good(lambda examples: self._plan.map(examples, return_exceptions=True), values)
        return _each(postprocess, values) if postprocess else values


def _each(step: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    results = []
    with torch.no_grad():
        for value in values:
            try:
                results.append(value if isinstance(value, Exception) else step(value))
            except Exception as error:
                results.append(error)
    return results
