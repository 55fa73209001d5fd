"""Lets a step write into a buffer that nothing will read again, where it would otherwise fill a new one.

Elementwise work then stays in cache. And filling a tensor row by row would otherwise take time that grows
with the square of its size.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.op_facts import facts_of, functional_twin
from abreast_engine.planning.simplifying import Replacement, rewritten
from abreast_engine.programs.graph import Graph, Step, Value
from abreast_engine.registry import overloads
from abreast_engine.rules.positions import pointwise_ops
from abreast_engine.torch_private.ops import Op

aten = torch.ops.aten


def _writer(view: Op) -> Any:
    def write(base: Tensor, source: Tensor, *where: Any, **more: Any) -> Tensor:
        view(base, *where, **more).copy_(source)
        return base

    return write


_IN_PLACE = {
    aten.select_scatter.default: _writer(aten.select.int),
    aten.slice_scatter.default: _writer(aten.slice.Tensor),
    aten.index_put.default: aten.index_put_.default,
}


# Other composite ops may hand back their argument, whatever their schemas say.
_ALWAYS_FRESH = (aten.linear.default, aten.matmul.default, aten.layer_norm.default, aten.group_norm.default)


@functools.cache
def _in_place_form(op: Op) -> Any:
    if op in _IN_PLACE or op.namespace != "aten" or op not in pointwise_ops():
        return _IN_PLACE.get(op)
    packet = getattr(aten, f"{op.overloadpacket.__name__}_", None)
    return next((twin for twin in overloads(packet) if functional_twin(twin) is op), None) if packet else None


def _may_alias(step: Step) -> bool:
    composite = isinstance(step.op, Op) and facts_of(step.op).composite and step.op not in _ALWAYS_FRESH
    return bool(step.inputs) and (step.is_view or composite)


def with_buffers_reused(graph: Graph) -> Graph:
    """The last rewrite of all: the others take it that no step changes a tensor."""
    owners: dict[Value, Value] = {}  # of the memory that a value may view
    fresh: set[Value] = set()
    last_read: dict[Value, Any] = {}
    for step in graph.steps:
        last_read.update((owners.get(value, value), step.result) for value in step.inputs)
        if _may_alias(step):
            owners.update(dict.fromkeys(step.outputs, owners.get(step.inputs[0], step.inputs[0])))
        elif getattr(step.op, "namespace", "aten") == "aten":
            fresh.update(step.outputs)
    last_read.update((owners.get(value, value), None) for value in graph.outputs)

    def reuse(step: Step) -> Replacement:
        if not (isinstance(step.op, Op) and (in_place := _in_place_form(step.op))):
            return None
        base, others = step.args[0], step.inputs[1:]
        if not (isinstance(base, Value) and base in fresh and last_read[base] is step.result):
            return None
        if (base.dtype, base.shape) != (step.result.dtype, step.result.shape):
            return None
        if any(owners.get(x, x) is base for x in others):
            return None
        return [Step(in_place, step.args, step.kwargs, step.result, step.line)], step.outputs

    return rewritten(graph, reuse)
