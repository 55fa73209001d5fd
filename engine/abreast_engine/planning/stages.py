"""One part of a plan, turned into code that takes a batch."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from abreast_engine.errors import EngineError
from abreast_engine.planning.kernels import with_kernels
from abreast_engine.planning.simplifying import simplified
from abreast_engine.planning.staging import Mode, Part
from abreast_engine.planning.tracing import batched, under_vmap
from abreast_engine.programs.codegen import Compiled, compile_graph
from abreast_engine.programs.graph import Graph, Sizes, Step, Value, map_leaves
from abreast_engine.programs.sizes import Size, Symbol, Term, is_symbolic, symbols_in


class Stage:
    def __init__(
        self,
        part: Part,
        sizes: Sizes,
        shared: Collection[Value],
        totals: Mapping[Size, Symbol],
        device: torch.device,
    ) -> None:
        """`totals` names the sum, over the batch, of each ragged size."""
        self.mode, self.part = part.mode, part.graph
        self.inputs, self.outputs = part.graph.inputs, part.graph.outputs
        self.guards: list[Term] = []
        self.problem: str | None = None  # why it runs under eager vmap
        self.run: Compiled
        try:
            if part.mode is Mode.PACKED:
                graph = _on_totals(part.graph, totals)
            else:
                graph = batched(part.graph, _sizes_in(part.graph, sizes), shared, device)
        except Exception as error:
            message = str(error).partition("\n")[0]
            self.problem = message if isinstance(error, EngineError) else f"{type(error).__name__}: {message}"
            self.run = under_vmap(compile_graph(part.graph, device), part.graph, shared, device)
        else:
            self.guards = graph.guards
            self.graph = with_kernels(simplified(graph, device), device)
            self.run = compile_graph(self.graph, device)


def _sizes_in(graph: Graph, sizes: Sizes) -> Sizes:
    terms = [size for value in graph.inputs for size in value.shape]
    used = set(symbols_in(*terms, *(argument for step in graph.steps for argument in step.arguments)))
    return {symbol: size for symbol, size in sizes.items() if symbol in used}


def _on_totals(graph: Graph, totals: Mapping[Size, Symbol]) -> Graph:
    """Packed examples are one long example, so the steps stay as they are, with totals for lengths."""
    renamed: dict[Value, Value] = {}

    def change(item: Any) -> Any:
        if isinstance(item, Value) and item.constant is None:
            return renamed.setdefault(item, Value(item.dtype, map_leaves(change, item.shape)))
        return totals[item] if is_symbolic(item) else item

    steps = []
    for step in graph.steps:
        if step.op is torch.ops.aten.expand.default:
            step = Step(step.op, (step.args[0], list(step.result.shape)), {}, step.result, step.line)
        steps.append(step.mapped(change))
        steps[-1].result = map_leaves(change, step.result)
    return Graph(map_leaves(change, graph.inputs), steps, map_leaves(change, graph.outputs))
