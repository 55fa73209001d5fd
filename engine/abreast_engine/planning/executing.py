"""Runs one batch of a program: through its pipeline where it can, else under eager vmap."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from abreast_engine.batching.parts import run_in_parts
from abreast_engine.errors import first_line
from abreast_engine.planning.blocks import Block, block_of
from abreast_engine.planning.gpu.graphs import in_full_precision
from abreast_engine.planning.gpu.transfers import Staging
from abreast_engine.planning.pipeline import Fit, Group, Pipeline
from abreast_engine.planning.simplifying import conditions_as_output, fold_constants
from abreast_engine.programs.agreement import agree
from abreast_engine.programs.codegen import compile_graph
from abreast_engine.programs.graph import Graph, Sizes, expect, size_of
from abreast_engine.programs.indices import sparing_the_gpu
from abreast_engine.programs.sizes import Symbol

_MAX_FORMS = 4096


@dataclass(slots=True)
class Outcomes:
    done: list[Block] = field(default_factory=list)  # outputs, which may be views
    missed: list[Block] = field(default_factory=list)  # inputs of the examples that take another path
    failed: dict[int, Exception] = field(default_factory=dict)


@dataclass(slots=True)
class Form:
    """What is known of inputs of one set of shapes and dtypes."""

    sizes: Sizes
    pipeline: Pipeline | None = None  # that `fit` is for
    fit: Fit | None = None


Work = list[tuple[Block, Form]]
# Stacked inputs to outputs that own their memory; None if an example leaves the path.
Shortcut = Callable[..., Sequence[Tensor] | None]


class Executor:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.device = device
        self.pipeline: Pipeline | None = None
        self.problem: str | None = None  # why there is no pipeline
        self._graph = fold_constants(graph, device)
        self._run_one = compile_graph(
            self._graph if device.type == "cpu" else in_full_precision(self._graph), device
        )
        self._has_conditions = any(step.op is expect for step in self._graph.steps)
        self._staging = None if device.type == "cpu" else Staging(device)
        self._forms: dict[Hashable, Form | None] = {}
        self._first_sizes: Sizes | None = None
        self._varying: set[Symbol] = set()  # other sizes are compiled in until they change
        self._checked: set[tuple[bool, bool]] = set()
        for step in self._graph.steps:
            if step.op is size_of:
                self.problem = f"a size depends on data at {step.line or 'one of its ops'}"

    def form(self, tensors: Sequence[Tensor]) -> Form | None:
        """None if the program does not hold for examples like these."""
        key = tuple([(tensor.shape[1:], tensor.dtype) for tensor in tensors])
        if key not in self._forms:
            if len(self._forms) >= _MAX_FORMS:
                self._forms.clear()
            typed = [dtype for _, dtype in key] == [value.dtype for value in self._graph.inputs]
            sizes = self._graph.bind(tuple(shape for shape, _ in key)) if typed else None
            self._forms[key] = None if sizes is None else Form(sizes)
        return self._forms[key]

    def prepare(self, work: Work) -> None:
        """Builds the pipeline, or builds it again if a size that it took as fixed has changed."""
        if self.problem or all(form.pipeline and form.pipeline is self.pipeline for _, form in work):
            return
        first = self._first_sizes = self._first_sizes or work[0][1].sizes
        changed = {symbol for _, form in work for symbol in first if form.sizes[symbol] != first[symbol]}
        for value in self._graph.inputs:
            if value.dtype is torch.int64 and value.symbols:  # its largest size is most often a length
                changed.add(max(value.symbols, key=lambda symbol: (first[symbol], symbol.index)))
        if self.pipeline is None or not changed <= self._varying:
            self._varying |= changed
            self._checked.clear()
            try:
                self.pipeline = Pipeline(conditions_as_output(self._graph), first, self._varying, self.device)
            except Exception as error:
                self._give_up(f"it could not be compiled ({first_line(error)})")
                return
        for block, form in work:
            if form.pipeline is not self.pipeline:
                form.pipeline = self.pipeline
                form.fit = self.pipeline.fit(tuple(tensor.shape[1:] for tensor in block.tensors))

    def run_batch(self, batch: Work) -> Outcomes:
        """Raises if any example does."""
        outcomes = Outcomes()
        if self.pipeline is None or batch[0][1].fit is None:
            for block, form in batch:
                self._run_eagerly(block, form, outcomes)
            return outcomes
        inputs = [block.tensors for block, _ in batch]
        from_host = self._staging and all(tensor.is_cpu for tensors in inputs for tensor in tensors)
        if self._staging:
            inputs = _together(self._staging.upload, inputs)
        groups = [
            Group(form.fit, len(block), xs)
            for (block, form), xs in zip(batch, inputs, strict=True)
            if form.fit
        ]
        members, results = zip(*self.pipeline.run(groups), strict=True)
        case = len(groups) > 1, groups[0].count > 1
        if case not in self._checked:
            ends = {end: members[end][end] for end in (0, -1)}
            if not all(self._agrees(groups[i], batch[i][1], results[end], end) for end, i in ends.items()):
                self._give_up("its compiled form gave another result than the program alone")
                return self.run_batch(batch)
            self._checked.add(case)
        moved = _together(self._staging.download, results) if self._staging and from_host else results
        for indices, outputs in zip(members, moved, strict=True):
            self._sort_out([batch[index][0] for index in indices], outputs, outcomes)
        return outcomes

    def _sort_out(self, blocks: list[Block], outputs: Sequence[Tensor], outcomes: Outcomes) -> None:
        """The last output of a program with conditions says which examples kept to its path."""
        rows = np.concatenate([block.rows for block in blocks]) if len(blocks) > 1 else blocks[0].rows
        holds = outputs[-1].numpy(force=True) if self._has_conditions else None
        done = Block(rows, outputs if holds is None else outputs[:-1])
        if holds is None or holds.all():
            outcomes.done.append(done)
            return
        each = np.split(~holds, np.cumsum(list(map(len, blocks)))[:-1])
        outcomes.missed += [block[missed] for block, missed in zip(blocks, each, strict=True) if missed.any()]
        outcomes.done += [done[holds]] if holds.any() else []

    def run_alone(self, block: Block, form: Form, outcomes: Outcomes) -> None:
        try:
            with sparing_the_gpu():
                outputs = self._run_one(form.sizes, *[x.to(self.device) for x in block.example()])
        except Exception as error:
            outcomes.failed[int(block.rows[0])] = error
            return
        if outputs is None:
            outcomes.missed.append(block)
        else:
            outcomes.done.append(Block(block.rows, [output[None] for output in outputs]).beside(block))

    def shortcut(self, tensors: Sequence[Tensor]) -> Shortcut | None:
        """For stacked inputs of exactly these shapes, once they have run as a single batch."""
        form, count = self.form(tensors), len(tensors[0])
        if not (form and form.fit and form.pipeline) or (False, count > 1) not in self._checked:
            return None
        if (count > 1 and count * form.fit.cost > 1) or any(
            x.device.type != self.device.type for x in tensors
        ):
            return None
        run = form.pipeline.for_one_group(form.fit, count)
        if not self._has_conditions:
            return run
        return lambda *inputs: outputs[:-1] if (outputs := run(*inputs))[-1].all() else None

    def _give_up(self, problem: str) -> None:
        self.problem, self.pipeline = problem, None
        self._forms.clear()

    def _agrees(self, group: Group, form: Form, outputs: Sequence[Tensor], index: int) -> bool:
        expected = self._run_one(form.sizes, *[x[index] for x in group.inputs])
        actual = [output[index] for output in outputs]
        if self._has_conditions and (not actual.pop() or expected is None):
            return True  # a near-tie may fall either way
        return agree(actual, expected, form.pipeline.precision if form.pipeline else 0)

    def _run_eagerly(self, block: Block, form: Form, outcomes: Outcomes) -> None:
        rows = torch.zeros(len(block))  # gives the batch size even to a program without inputs
        inputs = [x.to(self.device) for x in block.tensors]
        with sparing_the_gpu():
            parts = run_in_parts(lambda _, *xs: self._run_one(form.sizes, *xs), (rows, *inputs))
        for part in parts:
            if part.error is not None:
                raise part.error
            if len(part.leaves) == 1 and part.leaves[0] is None:
                outcomes.missed.append(block if part.rows is None else block[part.rows])
            else:
                outcomes.done.append(block_of(part, block.rows).beside(block))


def _together(
    move: Callable[[Sequence[Tensor]], list[Tensor]], lists: Sequence[Sequence[Tensor]]
) -> list[Sequence[Tensor]]:
    moved = iter(move([tensor for tensors in lists for tensor in tensors]))
    return [[next(moved) for _ in tensors] for tensors in lists]
