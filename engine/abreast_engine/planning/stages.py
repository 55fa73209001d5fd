"""One part of a plan, turned into code that takes a batch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast_engine.errors import first_line
from abreast_engine.planning.attention import PackedAttention
from abreast_engine.planning.cpu.tuning import TunedStage
from abreast_engine.planning.gpu.graphs import GpuStage, Record
from abreast_engine.planning.segmented import Segmented
from abreast_engine.planning.simplifying import producers, simplified
from abreast_engine.planning.staging import Mode, Part
from abreast_engine.planning.tracing import BATCH, batched, under_vmap
from abreast_engine.programs.codegen import Compiled, compile_graph
from abreast_engine.programs.graph import Graph, Sizes, Step, Value, map_leaves
from abreast_engine.programs.indices import sparing_the_gpu
from abreast_engine.programs.sizes import Size, Symbol, Term, is_symbolic

_REMEMBERED_BYTES = 16 * 2**20
_LARGEST_REMEMBERED = _REMEMBERED_BYTES // 64
_TENSOR_BYTES = 512  # besides its elements


class Stage:
    def __init__(
        self,
        part: Part,
        sizes: Sizes,
        shared: Collection[Value],
        totals: Mapping[Size, Symbol],
        device: torch.device,
        record: Record | None,
    ) -> None:
        """`totals` names the sum, over the batch, of each ragged size."""
        self.mode, self.part = part.mode, part.graph
        self.inputs, self.outputs = part.graph.inputs, part.graph.outputs
        self.guards: list[Term] = []
        self.problem: str | None = None  # why it runs under eager vmap
        self.tuned: TunedStage | GpuStage | None = None
        self.owns = [False] * len(self.outputs)  # whether each output is sure to have memory of its own
        self.segmented: Segmented | None = None
        self.run: Compiled
        if part.mode is Mode.ATTENTION:
            self.run = PackedAttention(part.graph)
            return
        if part.mode is Mode.SHARED:
            self.run = _Remembered(part.graph, device)
            return
        if part.mode is Mode.GROUPED:
            self.segmented = Segmented.of(part.graph)
        else:
            shared = ()  # it takes all groups at once, so each example brings its own group's value
        try:
            if part.mode is Mode.PACKED:
                graph = _on_totals(part.graph, totals)
            else:
                graph = batched(
                    part.graph, {symbol: sizes[symbol] for symbol in part.graph.symbols}, shared, device
                )
        except Exception as error:
            self.problem = first_line(error)
            eager = under_vmap(compile_graph(part.graph, device), part.graph, shared, device)
            self.run = sparing_the_gpu()(eager)
            return
        graph = simplified(graph, device)
        self.guards, self.owns = graph.guards, _owned_outputs(graph)
        if device.type == "cpu":
            self.run = self.tuned = TunedStage(graph)
        else:
            rows = next(iter(graph.symbols), None) if part.mode is Mode.PACKED else BATCH
            self.run = self.tuned = GpuStage(graph, device, rows, record)


class _Remembered:
    """A stage without inputs, such as one that makes positions or a mask."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._run, self._symbols = sparing_the_gpu()(compile_graph(graph, device)), graph.symbols
        self._kept: dict[tuple[int, ...], Sequence[Tensor]] = {}
        self._room = _REMEMBERED_BYTES

    def __call__(self, sizes: Sizes) -> Sequence[Tensor]:
        key = tuple([sizes[symbol] for symbol in self._symbols])
        if (outputs := self._kept.get(key)) is None:
            outputs = self._run(sizes)
            size = sum(x.nbytes + _TENSOR_BYTES for x in outputs) + _TENSOR_BYTES
            if size <= min(self._room, _LARGEST_REMEMBERED):
                self._kept[key], self._room = outputs, self._room - size
        return outputs


def _owned_outputs(graph: Graph) -> list[bool]:
    made_by = producers(graph)

    def owner(value: Value, through: Any = None) -> Value | None:
        step = made_by.get(value)
        if step is None or (step.is_view and through not in (None, step.op)):
            return None
        return owner(step.args[0], through) if step.is_view else value

    owners = [owner(value) for value in graph.outputs]
    whole = [owner(value, torch.ops.aten.reshape.default) for value in graph.outputs]
    return [value is not None and owners.count(value) == 1 for value in whole]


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
