"""Runs a graph on fake tensors: once to learn its shapes, and once under vmap to batch it."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from abreast_engine.batching.vmap import vmap
from abreast_engine.errors import CaptureError
from abreast_engine.programs.codegen import Compiled, compile_graph
from abreast_engine.programs.graph import Graph, Sizes, Step, Value
from abreast_engine.programs.recording import Recorder
from abreast_engine.programs.sizes import Formula, Symbol, evaluate, symbols_in
from abreast_engine.torch_private.tracing import replaying, tracing_with

BATCH = Symbol(-1)
_BATCH_HINT = 10_007  # no example is likely to have a size that happens to equal it


def with_shapes(graph: Graph, sizes: Sizes, varying: Collection[Symbol], device: torch.device) -> Graph:
    """The graph with every value's shape worked out. Symbols that are not `varying` become plain numbers."""
    recorder = Recorder()
    symbolic = {s: recorder.world.new_size(s, size) if s in varying else size for s, size in sizes.items()}
    for guard in graph.guards:
        bool(evaluate(guard, symbolic))  # tells torch what it may assume
    inputs = [_input(recorder, value, [], symbolic, device) for value in graph.inputs]
    with tracing_with(recorder), torch.no_grad(), replaying():
        outputs = _replay(recorder, graph, device)(symbolic, *inputs)
    return recorder.graph(outputs)


def batched(graph: Graph, sizes: Sizes, shared: Collection[Value], device: torch.device) -> Graph:
    """The graph for `BATCH` examples. Inputs and outputs have the batch dim first, unless `shared`."""
    recorder = Recorder()
    recorder.world.merges_symbols = False
    symbolic = {symbol: recorder.world.new_size(symbol, size) for symbol, size in sizes.items()}
    batch = recorder.world.new_size(BATCH, _BATCH_HINT)
    inputs = [_input(recorder, x, [] if x in shared else [batch], symbolic, device) for x in graph.inputs]
    run = under_vmap(_replay(recorder, graph, device), graph, shared, device, fallback="error")
    with tracing_with(recorder), torch.no_grad(), replaying():
        outputs = run(symbolic | {BATCH: batch}, *inputs)
    result = recorder.graph(outputs)
    # Rules do not branch on the batch size. Torch does, but only to choose between kernels or strides.
    for guard in result.guards:
        if isinstance(guard, Formula) and guard.function == "eq" and BATCH in symbols_in(guard):
            raise CaptureError("one of its ops cannot be traced for every batch size")
    result.guards = [guard for guard in result.guards if BATCH not in symbols_in(guard)]
    return result


def under_vmap(
    run: Compiled, graph: Graph, shared: Collection[Value], device: torch.device, fallback: Any = "loop"
) -> Compiled:
    in_dims, out_dims = ([None if x in shared else 0 for x in side] for side in (graph.inputs, graph.outputs))

    def run_batch(sizes: Sizes, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        def example(_: torch.Tensor, *inputs: torch.Tensor) -> Any:
            return run(sizes, *inputs)

        rows = torch.zeros(sizes[BATCH], device=device)  # gives the batch size even if all inputs are shared
        outputs: Sequence[torch.Tensor] = vmap(
            example, (0, *in_dims), out_dims, "different", fallback=fallback
        )(rows, *inputs)
        return outputs

    return run_batch


def _input(
    recorder: Recorder, value: Value, batch: list[Any], sizes: Sizes, device: torch.device
) -> torch.Tensor:
    return recorder.new_input([*batch, *(evaluate(size, sizes) for size in value.shape)], value.dtype, device)


def _replay(recorder: Recorder, graph: Graph, device: torch.device) -> Compiled:
    def note_line(step: Step) -> None:
        recorder.line = step.line

    return compile_graph(graph, device, note_line)
