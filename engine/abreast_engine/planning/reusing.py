"""Lets a step write into a buffer that nothing will read again, where it would otherwise copy all of it.

Without this, filling a tensor row by row would take time that grows with the square of its size.
"""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.planning.simplifying import Replacement, rewritten
from abreast_engine.programs.graph import Graph, Step, Value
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


def with_buffers_reused(graph: Graph) -> Graph:
    """The last rewrite of all: the others take it that no step changes a tensor."""
    owners: dict[Value, Value] = {}  # of the memory that a value may view
    fresh: set[Value] = set()
    last_read: dict[Value, Any] = {}
    for step in graph.steps:
        last_read.update((owners.get(value, value), step.result) for value in step.inputs)
        if step.is_view:
            owners.update(dict.fromkeys(step.outputs, owners.get(step.args[0], step.args[0])))
        elif getattr(step.op, "namespace", "aten") == "aten":
            fresh.update(step.outputs)
    last_read.update((owners.get(value, value), None) for value in graph.outputs)

    def reuse(step: Step) -> Replacement:
        if step.op not in _IN_PLACE:
            return None
        base, *others = step.inputs
        if (
            base not in fresh
            or last_read[base] is not step.result
            or any(owners.get(x, x) is base for x in others)
        ):
            return None
        return [Step(_IN_PLACE[step.op], step.args, step.kwargs, step.result, step.line)], step.outputs

    return rewritten(graph, reuse)
