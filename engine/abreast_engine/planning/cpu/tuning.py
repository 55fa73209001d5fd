"""Runs a stage on the CPU in whichever form proves fastest at each size."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from abreast_engine.planning.choosing import Contest
from abreast_engine.planning.cpu.fusing import Fused, can_fuse
from abreast_engine.planning.cpu.kernels import Layer, with_kernels
from abreast_engine.planning.reusing import with_buffers_reused
from abreast_engine.planning.tracing import BATCH
from abreast_engine.programs.agreement import agree, precision_of
from abreast_engine.programs.codegen import Compiled, compile_graph
from abreast_engine.programs.graph import Graph, Sizes

# Compiling takes seconds of a core, so it waits until a stage has shown that it is worth them.
HOT_SECONDS = 1.0
HOT_CALLS = 2000
_PLAIN_RUNS = 3  # at a size, before other forms are tried
_SMALL_SECONDS = 10e-6  # per step; below this a stage is bound by the cost of calling its ops
_HEAVY_OPS = (torch.ops.aten.scaled_dot_product_attention.default, torch.ops.aten.layer_norm.default)


class TunedStage:
    def __init__(self, graph: Graph) -> None:
        cpu = torch.device("cpu")
        self._graph, self._symbols = graph, graph.symbols
        plain = with_kernels(graph, cpu)
        self._layers = [step.op for step in plain.steps if isinstance(step.op, Layer)]
        others = [step.op for step in plain.steps if not isinstance(step.op, Layer) and not step.is_view]
        light = sum(op not in _HEAVY_OPS for op in others)
        self._has_chains, self._steps = 4 * light >= len(self._layers) + len(others), len(plain.steps)
        self._can_fuse = can_fuse(graph)
        self._candidates: list[Compiled] = [compile_graph(with_buffers_reused(plain), cpu)]
        if self._has_chains and not self._layers and all(x.shape[:1] == (BATCH,) for x in graph.inputs):
            self._candidates.append(functools.partial(_with_batch_innermost, self._candidates[0]))
        self._uncompiled = list(self._candidates)
        self._contest = Contest()
        self._chosen: dict[int, Compiled] = {}  # by bucket, once nothing more is to be learned
        self._timings: dict[int, list[float]] = defaultdict(list)  # the plain form's seconds, by bucket
        self._wanted: dict[int, Fused | None] = {}  # by bucket
        self._variants: dict[tuple[bool, bool], Fused] = {}
        self._waiting: list[Fused] = []
        self._verified: set[int] = set()
        self._seconds, self._calls = 0.0, 0
        self._learning = threading.Lock()  # several lanes may be in the stage at once
        self.eager = False  # whether to compile without waiting for the stage to be hot
        self.is_settled = True  # at every size that it has met since this was last set

    @property
    def description(self) -> str | None:
        return (
            "fused by Inductor" if any(run not in self._uncompiled for run in self._chosen.values()) else None
        )

    def __call__(self, sizes: Sizes, *inputs: Tensor) -> Sequence[Tensor]:
        work = 1
        for symbol in self._symbols:
            work *= sizes[symbol] or 1
        run = self._chosen.get(work.bit_length())
        if run is None and self._learning.acquire(blocking=False):
            try:
                return self._learn(work, sizes, inputs)
            finally:
                self._learning.release()
        outputs: Sequence[Tensor] = (run or self._uncompiled[0])(sizes, *inputs)
        return outputs

    def wait(self) -> None:
        for fused in self._waiting:
            fused.library.result()

    def _learn(self, work: int, sizes: Sizes, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        bucket, self.is_settled = work.bit_length(), False
        self._adopt_compiled()
        start = time.perf_counter()
        timings = self._timings[bucket]
        if len(timings) < _PLAIN_RUNS or len(self._candidates) == 1:
            for layer in self._layers:
                layer.is_settled = True
            outputs: Sequence[Tensor] = self._candidates[0](sizes, *inputs)
            if len(timings) < _PLAIN_RUNS and all(layer.is_settled for layer in self._layers):
                timings.append(time.perf_counter() - start)
        elif bucket not in self._verified:
            outputs = self._verify(bucket, sizes, inputs)
        else:
            outputs = self._contest.run(self._candidates, work, sizes, *inputs)
        self._seconds, self._calls = self._seconds + time.perf_counter() - start, self._calls + 1
        if len(timings) == _PLAIN_RUNS:
            self._decide(bucket, sizes)
        return outputs

    def _decide(self, bucket: int, sizes: Sizes) -> None:
        if bucket not in self._wanted:
            if not self._can_fuse:
                self._wanted[bucket] = None
            elif self.eager or self._seconds > HOT_SECONDS or self._calls > HOT_CALLS:
                self._wanted[bucket] = self._variant(bucket, sizes)
            else:
                return
        winner = self._contest.winners.get(bucket) if len(self._candidates) > 1 else 0
        if winner is not None and self._wanted[bucket] not in self._waiting:
            self._chosen[bucket] = self._candidates[winner]

    def _variant(self, bucket: int, sizes: Sizes) -> Fused | None:
        key = large, use_onednn = self._variant_key(bucket)
        if large and not self._has_chains:
            return None
        if key not in self._variants:
            self._variants[key] = Fused(
                self._graph,
                self._candidates[0],
                sizes,
                large=large,
                use_onednn=use_onednn,
                awaited=self.eager,
            )
            self._waiting.append(self._variants[key])
        return self._variants[key]

    def _variant_key(self, bucket: int) -> tuple[bool, bool]:
        widest = max(self._layers, key=lambda layer: layer.weight_count, default=None)
        return min(self._timings[bucket]) > _SMALL_SECONDS * self._steps, bool(
            widest and widest.prefers_onednn
        )

    def _adopt_compiled(self) -> None:
        for fused in [fused for fused in self._waiting if fused.library.done()]:
            self._waiting.remove(fused)
            if run := fused.bound():
                self._restart([*self._candidates, run])

    def _verify(self, bucket: int, sizes: Sizes, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        plain, *others = self._candidates
        expected: Sequence[Tensor] = plain(sizes, *inputs)
        sound = [run for run in others if self._gives(run, sizes, inputs, expected)]
        if sound != others:
            self._restart([plain, *sound])
        self._verified.add(bucket)
        return expected

    def _restart(self, candidates: list[Compiled]) -> None:
        self._candidates, self._contest = candidates, Contest()
        self._chosen.clear()
        self._verified.clear()

    def _gives(
        self, run: Compiled, sizes: Sizes, inputs: Sequence[Tensor], expected: Sequence[Tensor]
    ) -> bool:
        try:
            return agree(run(sizes, *inputs), expected, precision_of(self._graph))
        except RuntimeError:
            return False


def _with_batch_innermost(run: Compiled, sizes: Sizes, *inputs: Tensor) -> Sequence[Tensor]:
    """Elementwise kernels keep their inputs' layout, and vectorise badly along a dim as short as x, y, z."""
    outputs: Sequence[Tensor] = run(sizes, *[x.movedim(0, -1).contiguous().movedim(-1, 0) for x in inputs])
    return outputs
