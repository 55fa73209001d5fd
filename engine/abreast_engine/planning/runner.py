"""Runs one program on many examples. An example that fails, or leaves the program's path, does so alone."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.batching.parts import run_in_parts
from abreast_engine.errors import GuardMiss
from abreast_engine.planning.blocks import Block, form_of, merged, stack
from abreast_engine.planning.pipeline import Fit, Group, Pipeline
from abreast_engine.planning.simplifying import conditions_as_output, fold_constants
from abreast_engine.programs.agreement import agree
from abreast_engine.programs.codegen import compile_graph
from abreast_engine.programs.graph import Sizes, expect, size_of
from abreast_engine.programs.program import Program
from abreast_engine.programs.sizes import Symbol
from abreast_engine.torch_private.tracing import replaying

_MAX_FORMS = 4096
_FEW = 3  # so few examples of a failed batch are run one by one, not halved again


@dataclass(slots=True)
class Outcomes:
    done: list[Block] = field(default_factory=list)  # outputs
    missed: list[Block] = field(default_factory=list)  # inputs of the examples that take another path
    failed: dict[int, Exception] = field(default_factory=dict)


@dataclass(slots=True)
class _Form:
    """What is known of inputs of one set of shapes and dtypes."""

    sizes: Sizes
    pipeline: Pipeline | None = None  # that `fit` is for
    fit: Fit | None = None


Work = list[tuple[Block, _Form]]


class Runner:
    def __init__(self, program: Program, weights: Mapping[str, Tensor], device: Any = None) -> None:
        self.device = torch.device(device or "cpu")
        self.pipeline: Pipeline | None = None
        self.problem: str | None = None  # why the program is replayed under eager vmap instead
        with replaying():
            self._graph = fold_constants(program.graph(weights, self.device), self.device)
        self._run_one = compile_graph(self._graph, self.device)
        self._has_conditions = any(step.op is expect for step in self._graph.steps)
        self._is_random = self._graph.is_random
        self._forms: dict[Hashable, _Form | None] = {}
        self._first_sizes: Sizes | None = None
        # Other sizes are compiled in until they change. Those of integer tensors are most often lengths.
        self._varying: set[Symbol] = {
            symbol for value in self._graph.inputs if value.dtype is torch.int64 for symbol in value.symbols
        }
        self._checked: set[tuple[bool, bool]] = set()
        self._lock = threading.RLock()
        for step in self._graph.steps:
            if step.op is size_of:
                self.problem = f"a size depends on data at {step.line or 'one of its ops'}"

    def map(self, examples: Sequence[Sequence[Tensor]]) -> list[Any]:
        """For each example its outputs, or a GuardMiss, or the exception that the program raised."""
        rows: dict[Hashable, list[int]] = defaultdict(list)
        for row, example in enumerate(examples):
            rows[form_of(example)].append(row)
        outcomes = self.run([stack(group, [examples[row] for row in group]) for group in rows.values()])
        results: dict[int, Any] = dict(outcomes.failed)
        for block in outcomes.done:
            results.update(zip(block.rows.tolist(), map(list, block.unstacked()), strict=True))
        return [results[row] if row in results else _miss() for row in range(len(examples))]

    def stacked(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The outputs, and whether each example kept to the path (None if all did). Raises if any fails."""
        outcomes = self.run([Block(np.arange(len(tensors[0])), tensors)])
        for error in outcomes.failed.values():
            raise error
        if not outcomes.done:
            raise _miss()
        if not outcomes.missed:
            return merged(outcomes.done), None
        missed = np.concatenate([block.rows for block in outcomes.missed])
        blanks = Block(missed, [x.new_zeros(len(missed), *x.shape[1:]) for x in outcomes.done[0].tensors])
        return merged([*outcomes.done, blanks]), torch.from_numpy(
            ~np.isin(np.arange(len(tensors[0])), missed)
        )

    def run(self, blocks: Sequence[Block]) -> Outcomes:
        outcomes, work = Outcomes(), []
        with self._lock, replaying():
            for block in blocks:
                form = self._form(block)
                if form is None:
                    outcomes.missed.append(block)
                else:
                    work.append((block, form))
            self._prepare(work)
            for batch in _batches(work):
                self._run_isolating(batch, outcomes)
        return outcomes

    def _form(self, block: Block) -> _Form | None:
        key = tuple([(tensor.shape[1:], tensor.dtype) for tensor in block.tensors])
        if key not in self._forms:
            if len(self._forms) >= _MAX_FORMS:
                self._forms.clear()
            typed = [dtype for _, dtype in key] == [value.dtype for value in self._graph.inputs]
            sizes = self._graph.bind(tuple(shape for shape, _ in key)) if typed else None
            self._forms[key] = None if sizes is None else _Form(sizes)
        return self._forms[key]

    def _prepare(self, work: Work) -> None:
        """Builds the pipeline, or builds it again if a size that it took as fixed has changed."""
        new = [
            (block, form)
            for block, form in work
            if form.pipeline is None or form.pipeline is not self.pipeline
        ]
        if not new or self.problem:
            return
        first = self._first_sizes = self._first_sizes or new[0][1].sizes
        changed = {symbol for _, form in new for symbol in first if form.sizes[symbol] != first[symbol]}
        if self.pipeline is None or not changed <= self._varying:
            self._varying |= changed
            self._checked.clear()
            try:
                self.pipeline = Pipeline(conditions_as_output(self._graph), first, self._varying, self.device)
            except Exception as error:
                self._give_up(
                    f"it could not be compiled ({type(error).__name__}: {error})".partition("\n")[0]
                )
                return
            new = work
        for block, form in new:
            form.pipeline, form.fit = (
                self.pipeline,
                self.pipeline.fit(tuple(x.shape[1:] for x in block.tensors)),
            )

    def _give_up(self, problem: str) -> None:
        self.problem, self.pipeline = problem, None
        self._forms.clear()

    def _run_isolating(self, batch: Work, outcomes: Outcomes) -> None:
        """Halves a batch that fails, whether from one example's error or for lack of memory."""
        try:
            pieces = self._run_batch(batch)
        except Exception:
            pieces = None
        if pieces is not None:
            outcomes.done += pieces.done
            outcomes.missed += pieces.missed
        elif len(batch) > 1:
            self._run_isolating(batch[: len(batch) // 2], outcomes)
            self._run_isolating(batch[len(batch) // 2 :], outcomes)
        elif len(block := batch[0][0]) > _FEW:
            self._run_isolating([(block[: len(block) // 2], batch[0][1])], outcomes)
            self._run_isolating([(block[len(block) // 2 :], batch[0][1])], outcomes)
        else:
            for index in range(len(block)):
                self._run_alone(block[index : index + 1], batch[0][1], outcomes)

    def _run_alone(self, block: Block, form: _Form, outcomes: Outcomes) -> None:
        try:
            outputs = self._run_one(form.sizes, *[x.to(self.device) for x in block.example()])
        except Exception as error:
            outcomes.failed[int(block.rows[0])] = error
            return
        if outputs is None:
            outcomes.missed.append(block)
        else:
            outcomes.done.append(Block(block.rows, [output[None] for output in outputs]))

    def _run_batch(self, batch: Work) -> Outcomes:
        outcomes = Outcomes()
        groups = [
            Group(form.fit, len(block), [x.to(self.device) for x in block.tensors])
            for block, form in batch
            if form.fit is not None
        ]
        if self.pipeline is None or not groups:
            for block, form in batch:
                self._run_eagerly(block, form, outcomes)
            return outcomes
        results = self.pipeline.run(groups)
        case = len(groups) > 1, groups[0].count > 1
        if case not in self._checked:
            if not all(self._agrees(groups[end], batch[end][1], results[end], end) for end in (0, -1)):
                self._give_up("its compiled form gave another result than the program alone")
                return self._run_batch(batch)
            self._checked.add(case)
        for (block, _), outputs in zip(batch, results, strict=True):
            holds = outputs[-1].cpu().numpy() if self._has_conditions else None
            done = Block(block.rows, outputs if holds is None else outputs[:-1])
            if holds is None or holds.all():
                outcomes.done.append(done)
            else:
                outcomes.missed.append(block[~holds])
                outcomes.done += [done[holds]] if holds.any() else []
        return outcomes

    def _agrees(self, group: Group, form: _Form, outputs: Sequence[Tensor], index: int) -> bool:
        expected = self._run_one(form.sizes, *[x[index] for x in group.inputs])
        actual = [output[index] for output in outputs]
        if self._has_conditions and (not actual.pop() or expected is None):
            return True  # a near-tie may fall either way
        return agree(actual, expected, values=not self._is_random)

    def _run_eagerly(self, block: Block, form: _Form, outcomes: Outcomes) -> None:
        rows = torch.zeros(len(block))  # gives the batch size even to a program without inputs
        inputs = [x.to(self.device) for x in block.tensors]
        for part in run_in_parts(lambda _, *xs: self._run_one(form.sizes, *xs), (rows, *inputs)):
            taken = block if part.rows is None else block[part.rows]
            if part.error is not None:
                raise part.error
            if part.leaves == [None]:
                outcomes.missed.append(taken)
            else:
                pairs = zip(part.leaves, part.batched, strict=True)
                outputs = [x if batched else x.expand(len(taken), *x.shape) for x, batched in pairs]
                outcomes.done.append(Block(taken.rows, outputs))


def _miss() -> GuardMiss:
    return GuardMiss("the example does not take this program's path, or has other shapes or dtypes")


def _batches(work: Work) -> Iterator[Work]:
    """Cuts the work into batches whose buffers stay small. Blocks that the pipeline cannot take go alone."""
    batch: Work = []
    room = 1.0
    for block, form in work:
        if form.fit is None:
            yield [(block, form)]
            continue
        start = 0
        while start < len(block):
            count = min(len(block) - start, max(int(room / form.fit.cost), 1))
            batch.append((block if count == len(block) else block[start : start + count], form))
            start, room = start + count, room - count * form.fit.cost
            if room < form.fit.cost:
                yield batch
                batch, room = [], 1.0
    if batch:
        yield batch
