"""Runs a stage on a GPU: checks deferred, and small batches replayed as CUDA graphs, one per size bucket."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abreast_engine.planning.checks import with_deferred_checks
from abreast_engine.planning.reusing import with_buffers_reused
from abreast_engine.planning.simplifying import Replacement, rewritten
from abreast_engine.programs.agreement import agree, precision_of
from abreast_engine.programs.codegen import Compiled, compile_graph
from abreast_engine.programs.graph import Graph, Sizes, Step, Value
from abreast_engine.programs.sizes import Symbol, evaluate

aten = torch.ops.aten

# Runs the function once, and gives its outputs and a way to compute them again in the same memory.
Record = Callable[[Callable[[], Sequence[Tensor]]], tuple[Sequence[Tensor], Callable[[], object]]]

_FULL_PRECISION = False, False, True, False  # `_convolution`'s benchmark, deterministic, cuDNN and TF32

_MAX_BUCKET_BYTES = 32 * 2**20  # of the largest buffer; past this the kernels outweigh their launches
_CALLS_BEFORE_RECORDING = 2
_MAY_WAIT_FOR_THE_HOST = ("linalg", "cholesky", "index_put", "masked_scatter", "histc", "repeat_interleave")


def bucket_for(count: int) -> int:
    """Powers of two and the points halfway between them, so that at most a third of the rows are spare."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count > 2 and count <= power * 3 // 4 else power


def cuda_graph_recorder(device: torch.device) -> Record:
    """Its graphs share their memory, so they must run one at a time and have their outputs copied out."""
    pool = torch.cuda.graph_pool_handle()

    def record(run: Callable[[], Sequence[Tensor]]) -> tuple[Sequence[Tensor], Callable[[], object]]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        with torch.cuda.device(device), torch.cuda.graph(graph, pool, stream, "thread_local"):
            outputs = run()
        return outputs, graph.replay

    return record


def in_full_precision(graph: Graph) -> Graph:
    return rewritten(graph, _convolution_in_full_precision)


class GpuStage:
    def __init__(
        self, graph: Graph, device: torch.device, rows: Symbol | None, record: Record | None
    ) -> None:
        """`rows` counts positions that the stage treats independently, if it has such a size."""
        self._graph = graph
        checked, self._has_checks = with_deferred_checks(in_full_precision(graph))
        self._run: Compiled = compile_graph(with_buffers_reused(checked), device)
        self._rows, self._record = rows, record if _can_record(graph, rows) else None
        self._calls: dict[int, int] = {}
        self._buckets: dict[int, _Bucket | None] = {}
        self.eager = False
        self.is_settled = True

    @property
    def description(self) -> str | None:
        return "replayed as CUDA graphs" if any(self._buckets.values()) else None

    def wait(self) -> None:
        """Nothing is compiled in the background."""

    def __call__(self, sizes: Sizes, *inputs: Tensor) -> Sequence[Tensor]:
        outputs = list(self._outputs(sizes, inputs))
        if self._has_checks and not outputs.pop():
            raise IndexError("an index is out of range, or an assertion does not hold")
        return outputs

    def _outputs(self, sizes: Sizes, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        count = sizes[self._rows] if self._record and self._rows else 0
        size = bucket_for(count) if count else 0
        if bucket := self._buckets.get(size):
            return bucket.run(count, inputs)
        outputs: Sequence[Tensor] = self._run(sizes, *inputs)
        if size and size not in self._buckets:
            self.is_settled = False
            self._calls[size] = self._calls.get(size, 0) + 1
            if self._calls[size] >= _CALLS_BEFORE_RECORDING:
                self._buckets[size] = self._recorded(size, count, inputs, outputs)
        return outputs

    def _recorded(
        self, size: int, count: int, inputs: Sequence[Tensor], expected: Sequence[Tensor]
    ) -> "_Bucket | None":
        assert self._rows is not None
        assert self._record is not None
        sizes = {self._rows: size}
        values = [value for step in self._graph.steps for value in step.outputs]
        if max((_bytes_of(value, sizes) for value in values), default=0) > _MAX_BUCKET_BYTES:
            return None
        try:
            bucket = _Bucket(
                self._graph, self._rows, size, inputs, lambda *xs: self._run(sizes, *xs), self._record
            )
            return bucket if agree(bucket.run(count, inputs), expected, precision_of(self._graph)) else None
        except RuntimeError:  # an op that cannot be recorded
            self._record = None
            return None


class _Bucket:
    def __init__(
        self, graph: Graph, rows: Symbol, size: int, inputs: Sequence[Tensor], run: Compiled, record: Record
    ) -> None:
        self._size = size
        self._in_dims, self._out_dims = (
            [x.shape.index(rows) for x in xs] for xs in (graph.inputs, graph.outputs)
        )
        self._inputs = [
            x.new_empty([evaluate(each, {rows: size}) for each in value.shape])
            for x, value in zip(inputs, graph.inputs, strict=True)
        ]
        self._fill(inputs[0].shape[self._in_dims[0]], inputs)
        run(*self._inputs)  # libraries pick their kernels on first meeting a shape, which cannot be recorded
        self._outputs, self._replay = record(
            lambda: [x.clone(memory_format=torch.contiguous_format) for x in run(*self._inputs)]
        )
        # Spoilt, so that the check cannot pass a graph that replays nothing.
        for output in self._outputs:
            output.copy_(output.logical_not())

    def run(self, count: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._fill(count, inputs)
        self._replay()
        used = [x.narrow(dim, 0, count) for x, dim in zip(self._outputs, self._out_dims, strict=False)]
        return [x.clone() for x in (*used, *self._outputs[len(used) :])]  # the next replay overwrites them

    def _fill(self, count: int, inputs: Sequence[Tensor]) -> None:
        """Spare rows repeat the first: nothing of an earlier batch is left, and no check fails anew."""
        for buffer, x, dim in zip(self._inputs, inputs, self._in_dims, strict=True):
            buffer.narrow(dim, 0, count).copy_(x)
            if count < self._size:
                buffer.narrow(dim, count, self._size - count).copy_(x.narrow(dim, 0, 1))


def _can_record(graph: Graph, rows: Symbol | None) -> bool:
    if rows is None or graph.symbols != [rows] or not graph.inputs or graph.is_random:
        return False
    if any(kind in str(step.op) for step in graph.steps for kind in _MAY_WAIT_FOR_THE_HOST):
        return False
    return all(value.shape.count(rows) == 1 for value in (*graph.inputs, *graph.outputs))


def _bytes_of(value: Value, sizes: Sizes) -> int:
    return int(torch.Size(evaluate(size, sizes) for size in value.shape).numel()) * value.dtype.itemsize


def _convolution_in_full_precision(step: Step) -> Replacement:
    """cuDNN would use TF32 by default."""
    if step.op is not aten.convolution.default:
        return None
    args = (*step.args, *_FULL_PRECISION)
    return [Step(aten._convolution.default, args, {}, step.result, step.line)], step.outputs
