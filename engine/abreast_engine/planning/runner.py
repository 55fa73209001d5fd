"""Runs one program on many examples. An example that fails, or leaves the program's path, does so alone."""

import functools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.planning.blocks import Block
from abreast_engine.planning.executing import Executor, Outcomes, Work
from abreast_engine.programs.program import Program
from abreast_engine.torch_private.tracing import replaying

_FEW = 3  # so few examples of a failed batch are run one by one, not halved again
_BATCHES_TO_TUNE_ON = 3
_MOST_TUNING_RUNS = 200
_FULL_BATCH = 4096
_SLACK = 1.01  # so that rounding leaves nothing over


class Runner:
    def __init__(self, program: Program, weights: Mapping[str, Tensor], device: Any = None) -> None:
        device = torch.device(device or "cpu")
        with replaying():
            self.executor = Executor(program.graph(weights, device), device)
        self.lock = threading.RLock()

    def run(self, blocks: Sequence[Block]) -> Outcomes:
        outcomes = Outcomes()
        with self.lock, replaying():
            for batch in _batches(self._work(blocks, outcomes)):
                self._run_isolating(batch, outcomes)
        return outcomes

    def tune(self, blocks: Sequence[Block]) -> None:
        """Times and compiles all there is to for these examples, for one of them, and for a full batch."""
        with self.lock, replaying():
            given = list(_batches(self._work(blocks, Outcomes())))
            pipeline = self.executor.pipeline
            if not given or pipeline is None:
                return
            block, form = given[0][0]
            count = min(_FULL_BATCH, max(int(1 / form.fit.cost), 1)) if form.fit else 1
            full = [(block[np.arange(count) % len(block)], form)] if len(blocks) == 1 else given[-1]
            for batch in (full, *given[:: -(-len(given) // _BATCHES_TO_TUNE_ON)], [(block[:1], form)]) * 2:
                for _ in range(_MOST_TUNING_RUNS):
                    if pipeline.settles(functools.partial(self._run_isolating, batch, Outcomes())):
                        break

    def _work(self, blocks: Sequence[Block], outcomes: Outcomes) -> Work:
        work = []
        for block in blocks:
            if form := self.executor.form(block.tensors):
                work.append((block, form))
            else:
                outcomes.missed.append(block)
        self.executor.prepare(work)
        return work

    def _run_isolating(self, batch: Work, outcomes: Outcomes) -> None:
        """Halves a batch that fails, whether from one example's error or for lack of memory."""
        try:
            pieces = self.executor.run_batch(batch)
        except Exception:
            pieces = None
        block, form = batch[0]
        if pieces is not None:
            outcomes.done += pieces.done
            outcomes.missed += pieces.missed
        elif len(batch) > 1:
            self._run_isolating(batch[: len(batch) // 2], outcomes)
            self._run_isolating(batch[len(batch) // 2 :], outcomes)
        elif len(block) > _FEW:
            self._run_isolating([(block[: len(block) // 2], form)], outcomes)
            self._run_isolating([(block[len(block) // 2 :], form)], outcomes)
        else:
            for index in range(len(block)):
                self.executor.run_alone(block[index : index + 1], form, outcomes)


def _batches(work: Work) -> Iterator[Work]:
    """Cuts the work into batches whose buffers stay small. Blocks that the pipeline cannot take go alone."""
    batch: Work = []
    room = whole = _even_share(work)
    for block, form in work:
        if form.fit is None:
            yield [(block, form)]
            continue
        start = 0
        while start < len(block):  # a lane takes whole blocks, so none is more than one lane's worth
            count = min(len(block) - start, max(int(min(room, 1) / form.fit.cost), 1))
            batch.append((block if count == len(block) else block[start : start + count], form))
            start, room = start + count, room - count * form.fit.cost
            if room <= 0 or (len(work) == 1 and room < form.fit.cost):
                yield batch
                batch, room = [], whole
    if batch:
        yield batch


def _even_share(work: Work) -> float:
    """The size of each batch of mixed lengths: a small last one would be slow for what it holds."""
    pipeline = work[0][1].pipeline if len(work) > 1 else None
    total = sum(len(block) * form.fit.cost for block, form in work if form.fit) if pipeline else 0
    return _SLACK * total / math.ceil(total / pipeline.lanes) if pipeline and total else 1
