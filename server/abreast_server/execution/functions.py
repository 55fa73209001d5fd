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
from abreast_server import json_text
from abreast_server.execution.fields import Stacked, field_for
from abreast_server.execution.schema import Schema, json_schema_of
from abreast_server.execution.stacking import map_good, run_parts
from abreast_server.execution.v2_codec import V2Codec
from abreast_server.service import Declaration
from abreast_server.workers.messages import FunctionInfo


class ServedFunction:
    def __init__(self, name: str, declared: Declaration, device: str) -> None:
        self._name, self._declared = name, declared
        self.schema = Schema(declared.preprocess or declared.fn, declared.example)
        # It shares the app's weights to spare a copy, and is made afresh if one's version counter moves.
        self._plan = Plan(
            declared.fn, device=device, tier=declared.tier, copy_weights=False, stack_numbers=False
        )
        self._weights = self._plan.weights_digest()
        (self._result,) = self._run_conformed([copy.deepcopy(self.schema.example)])
        if isinstance(self._result, Exception):
            raise RuntimeError(f"{name!r} fails on its own example") from self._result
        self.schema.result = field_for(self._result)
        # Stacking would turn Python numbers and NumPy arrays into tensors, which the function could see.
        direct = not (declared.preprocess or declared.postprocess)
        self._stackable = direct and self.schema.parameters.stackable and self.schema.result.stackable

    @property
    def tier(self) -> str:
        return self._plan.tier

    def explain(self) -> str:
        """Under the name that callers know, which need not be the function's own."""
        return f"{self._name}:{self._plan.explain().partition(':')[2]}"

    def describe(self) -> FunctionInfo:
        fn, schema = self._declared.fn, self.schema
        (example,) = wire.unpack(wire.pack([schema.example]), json_text.as_lists)
        return FunctionInfo(
            description=(inspect.getdoc(fn) or "") if inspect.isfunction(fn) else "",
            request_schema=json_schema_of(schema.parameters),
            result_schema=json_schema_of(schema.result),
            example=json_text.encode(dict(zip(schema.names, example, strict=True))),
            tensors=V2Codec(schema, 1).metadata(),
            takes_bytes=schema.takes_bytes,
            tier=self.tier,
            explanation=self.explain(),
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
