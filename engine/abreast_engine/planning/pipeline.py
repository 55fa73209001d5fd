"""Runs a program's stages on groups of examples, packing and unpacking values between them."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast_engine.planning.attention import Segments
from abreast_engine.planning.choosing import Contest
from abreast_engine.planning.costs import Costs
from abreast_engine.planning.cpu.lanes import lane_count, side_by_side
from abreast_engine.planning.gpu.graphs import cuda_graph_recorder
from abreast_engine.planning.simplifying import simplified
from abreast_engine.planning.stages import Stage
from abreast_engine.planning.staging import Mode, ragged_dim, split_into_parts
from abreast_engine.planning.tracing import BATCH, with_shapes
from abreast_engine.planning.weights import with_tuned_weights
from abreast_engine.programs.agreement import precision_of
from abreast_engine.programs.graph import Graph, Shapes, Sizes, Value
from abreast_engine.programs.sizes import Size, Symbol, evaluate

_LEAST_FOR_LANES = 0.05  # of a full batch


@dataclass(frozen=True, slots=True)
class Fit:
    """What a pipeline needs to know of one set of input shapes."""

    sizes: Sizes
    lengths: dict[Size, int]  # of each ragged dim
    cost: float  # the share of a batch that one such example takes
    effort: int


@dataclass(frozen=True, slots=True)
class Group:
    fit: Fit
    count: int
    inputs: Sequence[Tensor]


class Pipeline:
    def __init__(self, graph: Graph, sizes: Sizes, varying: Collection[Symbol], device: torch.device) -> None:
        graph = with_tuned_weights(simplified(with_shapes(graph, sizes, varying, device), device))
        self.precision = precision_of(graph)
        parts, self._shared = split_into_parts(graph)
        values = [*graph.inputs, *(value for step in graph.steps for value in step.outputs)]
        self._dims = {value: dim for value in values if (dim := ragged_dim(value)) is not None}
        ragged = dict.fromkeys(value.shape[dim] for value, dim in self._dims.items())
        self._totals = {size: Symbol(BATCH.index - 1 - number) for number, size in enumerate(ragged)}
        record = cuda_graph_recorder(device) if device.type == "cuda" else None
        self.stages = [Stage(part, sizes, self._shared, self._totals, device, record) for part in parts]
        self._inputs, self._outputs, self._device = graph.inputs, graph.outputs, device
        guards = dict.fromkeys([*graph.guards, *(guard for stage in self.stages for guard in stage.guards)])
        self._signature = Graph(graph.inputs, [], [], list(guards))
        self._contest, self._is_settled = Contest(holds_others=True), True
        self._costs = Costs(graph, device)
        last_use = {
            value: stage for stage in self.stages for value in stage.inputs if value not in graph.outputs
        }
        self._spent = {stage: [x for x in stage.inputs if last_use.get(x) is stage] for stage in self.stages}

    def fit(self, shapes: Shapes) -> Fit | None:
        sizes = self._signature.bind(shapes)
        if sizes is None:
            return None
        lengths = {size: evaluate(size, sizes) for size in self._totals}
        return Fit(sizes, lengths, self._costs.share(sizes), self._costs.effort(sizes))

    @property
    def lanes(self) -> int:
        """How many full batches of mixed lengths it can run side by side."""
        return lane_count() if self._device.type == "cpu" else 1

    def run(self, groups: Sequence[Group]) -> list[Sequence[Tensor]]:
        """Each group's outputs. They may be views of inputs, of constants or of other groups' outputs."""
        if len(groups) == 1 or sum(group.count * group.fit.cost for group in groups) < _LEAST_FOR_LANES:
            return self._run_stages(groups)
        efforts = [group.count * group.fit.effort for group in groups]
        total = sum(efforts)
        if not 1 < self.lanes <= total / max(efforts):
            return self._run_stages(groups)
        ways: list[Callable[..., Any]] = [
            functools.partial(side_by_side, self._run_stages, costs=efforts),
            self._run_stages,
        ]
        self._is_settled &= self._contest.is_decided(total)
        results: list[Sequence[Tensor]] = self._contest.run(ways, total, groups)
        return results

    def _run_stages(self, groups: Sequence[Group]) -> list[Sequence[Tensor]]:
        values = _Values(groups, self._dims, self._shared)
        for position, value in enumerate(self._inputs):
            values.parts[value] = [group.inputs[position] for group in groups]
        totals = {BATCH: sum(group.count for group in groups)}
        for size, symbol in self._totals.items():
            totals[symbol] = sum(group.count * group.fit.lengths[size] for group in groups)
        sizes = [{**group.fit.sizes, BATCH: group.count} for group in groups]

        @functools.cache
        def segments(size: Size) -> Segments:
            return Segments([(group.count, group.fit.lengths[size]) for group in groups], self._device)

        for stage in self.stages:
            if stage.mode is Mode.GROUPED:
                results = list(map(stage.run, sizes, *map(values.by_group, stage.inputs)))
                values.parts.update(zip(stage.outputs, zip(*results, strict=True), strict=True))
            else:
                layout = segments(stage.inputs[0].shape[2]) if stage.mode is Mode.ATTENTION else totals
                outputs = stage.run(layout, *map(values.whole, stage.inputs))
                values.wholes.update(zip(stage.outputs, outputs, strict=True))
            for value in self._spent[stage]:
                values.parts.pop(value, None)
                values.wholes.pop(value, None)
        columns = [values.stacked(value) for value in self._outputs]
        return [[column[index] for column in columns] for index in range(len(groups))]

    def for_one_group(self, fit: Fit, count: int) -> Callable[..., Sequence[Tensor]]:
        """Takes a group's inputs to outputs that own their memory, with as little Python as can be."""
        stage = self.stages[0] if len(self.stages) == 1 else None
        if stage is None or stage.mode is not Mode.DENSE or not set(self._outputs) <= set(stage.outputs):
            return lambda *inputs: list(map(_copy, self.run([Group(fit, count, inputs)])[0]))
        run, sizes = stage.run, {BATCH: count}
        given = [self._inputs.index(value) for value in stage.inputs]
        taken = [
            (index, Tensor.contiguous if stage.owns[index] and self._outputs.count(value) == 1 else _copy)
            for value in self._outputs
            for index in [stage.outputs.index(value)]
        ]

        def run_group(*inputs: Tensor) -> Sequence[Tensor]:
            outputs = run(sizes, *[inputs[position] for position in given])
            return [finish(outputs[index]) for index, finish in taken]

        return run_group

    def settles(self, run: Callable[[], None]) -> bool:
        """Runs a batch, and waits for what it asks to have compiled. True if nothing was left to tune."""
        tuned = [stage.tuned for stage in self.stages if stage.tuned]
        for stage in tuned:
            stage.eager = stage.is_settled = True
        self._is_settled = True
        run()
        for stage in tuned:
            stage.eager = False
            stage.wait()
        return self._is_settled and all(stage.is_settled for stage in tuned)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class _Values:
    """A value is held whole, or as one tensor per group, or both.

    Whole, a ragged value has its examples end to end along its ragged dim, and any other has them along a new
    first dim. By group, the examples are along a new first dim, unless the group shares the value.
    """

    def __init__(self, groups: Sequence[Group], dims: dict[Value, int], shared: Collection[Value]) -> None:
        self.groups, self.dims, self.shared = groups, dims, shared
        self.wholes: dict[Value, Tensor] = {}
        self.parts: dict[Value, Sequence[Tensor]] = {}

    def whole(self, value: Value) -> Tensor:
        if value not in self.wholes:
            parts, dim = self.stacked(value), self.dims.get(value)
            if dim is not None:  # [B, ..., L, ...] -> [..., B * L, ...]
                parts = [part.movedim(0, dim).flatten(dim, dim + 1) for part in parts]
            self.wholes[value] = torch.cat(list(parts), dim or 0) if len(parts) > 1 else parts[0]
        return self.wholes[value]

    def by_group(self, value: Value) -> Sequence[Tensor]:
        if value not in self.parts:
            whole, dim = self.wholes[value], self.dims.get(value)
            if dim is None:
                self.parts[value] = whole.split_with_sizes([group.count for group in self.groups])
            else:
                shapes = [(group.count, group.fit.lengths[value.shape[dim]]) for group in self.groups]
                pieces = whole.split_with_sizes([count * length for count, length in shapes], dim)
                self.parts[value] = [
                    piece.unflatten(dim, shape).movedim(dim, 0)
                    for piece, shape in zip(pieces, shapes, strict=True)
                ]
        return self.parts[value]

    def stacked(self, value: Value) -> Sequence[Tensor]:
        if value.constant is None and value not in self.shared:
            return self.by_group(value)
        parts = self.parts[value] if value.constant is None else [value.constant] * len(self.groups)
        return [part.expand(group.count, *part.shape) for part, group in zip(parts, self.groups, strict=True)]
