"""Runs a program's stages on groups of examples, packing and unpacking values between them."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from abreast_engine.planning.choosing import Contest
from abreast_engine.planning.costs import Costs
from abreast_engine.planning.cpu.lanes import lane_count, side_by_side
from abreast_engine.planning.gpu.graphs import cuda_graph_recorder
from abreast_engine.planning.segmented import Segmented
from abreast_engine.planning.segments import Layout
from abreast_engine.planning.simplifying import simplified
from abreast_engine.planning.stages import Stage
from abreast_engine.planning.staging import Mode, ragged_dim, split_into_parts
from abreast_engine.planning.tracing import BATCH, with_shapes
from abreast_engine.planning.values import Values
from abreast_engine.planning.weights import with_tuned_weights
from abreast_engine.programs.agreement import agree, precision_of
from abreast_engine.programs.graph import Graph, Shapes, Sizes
from abreast_engine.programs.sizes import Size, Symbol, evaluate

_LEAST_FOR_LANES = 2 * 10**7  # effort for each group; with less, lanes queue for the interpreter's lock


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


# Some of the groups, by index, and their examples' outputs stacked in that order.
Piece = tuple[Sequence[int], Sequence[Tensor]]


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
        self._verified: set[Stage] = set()
        self._costs = Costs(graph, device)
        last_use = {
            value: stage for stage in self.stages for value in stage.inputs if value not in graph.outputs
        }
        self._spent = {stage: [x for x in stage.inputs if last_use.get(x) is stage] for stage in self.stages}

    def fit(self, shapes: Shapes) -> Fit | None:
        sizes = self._signature.bind(shapes)
        if sizes is None:
            return None
        lengths = {size: evaluate(size, sizes) for size in self._costs.sizes}
        return Fit(sizes, lengths, self._costs.share(lengths), self._costs.effort(lengths))

    @property
    def lanes(self) -> int:
        """How many full batches of mixed lengths it can run side by side."""
        return lane_count() if self._device.type == "cpu" else 1

    def run(self, groups: Sequence[Group]) -> list[Piece]:
        """The outputs may be views of inputs, of constants or of other pieces' outputs."""
        run, every = functools.partial(self._run_stages, groups), range(len(groups))
        efforts = [group.count * group.fit.effort for group in groups]
        total = sum(efforts)
        if total < _LEAST_FOR_LANES * len(groups) or not 1 < self.lanes <= total / max(efforts):
            return run(every)
        self._is_settled &= self._contest.is_decided(total)
        # Lanes come first. Threads that wait for each other at every op are far slower on a busy machine.
        pieces: list[Piece] = self._contest.run(
            [lambda: side_by_side(run, efforts), lambda: run(every)], total
        )
        return pieces

    def _run_stages(self, all_groups: Sequence[Group], chosen: Sequence[int]) -> list[Piece]:
        groups = [all_groups[index] for index in chosen]
        counts = [group.count for group in groups]
        layout = Layout(counts, [group.fit.lengths for group in groups], self._device)
        values = Values(layout, self._dims, self._shared)
        for position, value in enumerate(self._inputs):
            values.parts[value] = [group.inputs[position] for group in groups]
        totals = {BATCH: sum(counts)} | {symbol: layout[size].total for size, symbol in self._totals.items()}
        for stage in self.stages:
            if (segmented := stage.segmented) and segmented.suits(layout):
                self._run_segmented(stage, segmented, groups, values)
            elif stage.mode in (Mode.GROUPED, Mode.SHARED):
                _run_by_group(stage, groups, values)
            else:
                sizes = layout if stage.mode is Mode.ATTENTION else totals
                outputs = stage.run(sizes, *map(values.whole, stage.inputs))
                values.wholes.update(zip(stage.outputs, outputs, strict=True))
            for value in self._spent[stage]:
                values.forget(value)
        if not any(value.symbols for value in self._outputs):
            return [(chosen, list(map(values.whole, self._outputs)))]
        columns = [values.stacked(value) for value in self._outputs]
        return [([index], [column[place] for column in columns]) for place, index in enumerate(chosen)]

    def _run_segmented(
        self, stage: Stage, segmented: Segmented, groups: Sequence[Group], values: Values
    ) -> None:
        """The first time, it is compared with a run by groups."""

        def outputs() -> list[Tensor]:
            return segmented(values.layout, *map(values.whole, stage.inputs))

        def packed() -> None:
            values.wholes.update(zip(stage.outputs, outputs(), strict=True))

        by_group = functools.partial(_run_by_group, stage, groups, values)
        if stage not in self._verified:
            actual = outputs()
            by_group()
            if agree(actual, list(map(values.whole, stage.outputs)), self.precision):
                self._verified.add(stage)
            else:
                stage.segmented = None
        elif race := segmented.race(values.layout):
            contest, steps = race
            self._is_settled &= contest.is_decided(steps)
            contest.run([packed, by_group], steps)
        else:
            packed()

    def for_one_group(self, fit: Fit, count: int) -> Callable[..., Sequence[Tensor]]:
        """Takes a group's inputs to outputs that own their memory, with as little Python as can be."""
        stage = self.stages[0] if len(self.stages) == 1 else None
        if stage is None or stage.mode is not Mode.DENSE or not set(self._outputs) <= set(stage.outputs):
            return lambda *inputs: list(map(_copy, self.run([Group(fit, count, inputs)])[0][1]))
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


def _run_by_group(stage: Stage, groups: Sequence[Group], values: Values) -> None:
    sizes = [{**group.fit.sizes, BATCH: group.count} for group in groups]
    results = list(map(stage.run, sizes, *map(values.by_group, stage.inputs)))
    values.parts.update(zip(stage.outputs, zip(*results, strict=True), strict=True))
