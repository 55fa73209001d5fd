"""A stage as one compiled library: its elementwise chains fused, and no Python between its ops."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from abreast_engine.planning.checks import is_deferrable, with_deferred_checks
from abreast_engine.planning.cpu.compiler import Library, compiler
from abreast_engine.planning.simplifying import Replacement, can_raise, rewritten
from abreast_engine.planning.weights import has_fixed_weights
from abreast_engine.programs.codegen import Compiled
from abreast_engine.programs.graph import Graph, Sizes, Step, Value, map_leaves
from abreast_engine.programs.program import program_of
from abreast_engine.programs.sizes import evaluate
from abreast_engine.torch_private import onednn

aten = torch.ops.aten

MAX_STEPS = 1500
# The only strings that may reach generated code: options that ops choose from.
_OPTIONS = {"none", "tanh", "floor", "trunc", "sum", "prod", "mean", "amax", "amin", "L", "U", "reduced"}
_TINY_PRODUCT = 512  # multiplications; below this a library call per example costs more than the sum
_OVERFLOW_EARLY = (aten.sinh.default, aten.cosh.default)  # in their vector forms
_PRODUCTS = (aten.matmul.default, aten.bmm.default)
_EXACT_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)


def can_fuse(graph: Graph) -> bool:
    for step in graph.steps:
        if step.op.namespace != "aten" or step.is_random or step.op in _OVERFLOW_EARLY:
            return False
        if any(value.dtype not in _EXACT_DTYPES for value in step.outputs):
            return False
        reports_failure = step.op.overloadpacket.__name__.endswith("_ex")
        if can_raise(step) and not (reports_failure or is_deferrable(step)):
            return False
        if step.outputs and any(isinstance(item, str) and item not in _OPTIONS for item in step.arguments):
            return False
    return 2 <= sum(not step.is_view for step in graph.steps) <= MAX_STEPS


class Fused:
    """`plain` serves the sizes that the library does not hold for, and the batches that fail a check."""

    def __init__(
        self, graph: Graph, plain: Compiled, sizes: Sizes, *, large: bool, use_onednn: bool, awaited: bool
    ) -> None:
        graph, self._has_checks = with_deferred_checks(rewritten(graph, _tiny_product_as_sum))
        if use_onednn:
            graph = rewritten(graph, _linear_by_onednn)
        self._plain = plain
        self._constants = [
            value.constant.contiguous() for value in graph.constants if value.constant is not None
        ]
        visible = {size for value in graph.inputs for size in value.shape}
        self._hidden = [symbol for symbol in graph.symbols if symbol not in visible]
        # Constants are inputs, so that stages which differ only in their weights share a library.
        inputs = {value: Value(value.dtype, value.shape) for value in graph.constants}

        def as_input(item: Any) -> Any:
            return inputs.get(item, item) if isinstance(item, Value) else item

        carriers = [Value(torch.float32, (symbol, 0)) for symbol in self._hidden]
        steps = [step.mapped(as_input) for step in graph.steps]
        whole = Graph(
            [*carriers, *graph.inputs, *inputs.values()], steps, map_leaves(as_input, graph.outputs)
        )
        hints = {symbol: sizes[symbol] for symbol in graph.symbols}
        self.library: Future[Library | None] = compiler().request(program_of(whole)[0], hints, large, awaited)

    def bound(self) -> Compiled | None:
        """Call once `library` is done."""
        library = self.library.result()
        if library is None:
            return None
        run_library, guards = library.run, library.guards
        plain, hidden, constants, has_checks = self._plain, self._hidden, self._constants, self._has_checks

        def run(sizes: Sizes, *inputs: Tensor) -> Sequence[Tensor]:
            if not guards or all(evaluate(guard, sizes) for guard in guards):
                carriers = [torch.empty(sizes[symbol], 0) for symbol in hidden]
                outputs = run_library([*carriers, *map(Tensor.contiguous, inputs), *constants])
                if not has_checks or outputs.pop():
                    return outputs
            return plain(sizes, *inputs)  # type: ignore[no-any-return]

        return run


def _linear_by_onednn(step: Step) -> Replacement:
    if (
        step.op is not aten.linear.default
        or not has_fixed_weights(step)
        or step.result.dtype != torch.float32
    ):
        return None
    op, args = onednn.linear_call(step.args[0], step.args[1], step.named("bias"))
    return [Step(op, args, {}, step.result, step.line)], step.outputs


def _tiny_product_as_sum(step: Step) -> Replacement:
    if (
        step.op not in _PRODUCTS
        or not step.result.dtype.is_floating_point
        or min(x.ndim for x in step.args) < 2
    ):
        return None
    a, b = step.args
    sizes = (*a.shape[-2:], b.shape[-1])
    if not all(isinstance(size, int) for size in sizes) or math.prod(sizes) > _TINY_PRODUCT:
        return None
    rows, columns, terms = (Value(step.result.dtype) for _ in range(3))
    return [  # [..., k, n, 1] * [..., 1, n, m], summed over n
        Step(aten.unsqueeze.default, (a, -1), {}, rows),
        Step(aten.unsqueeze.default, (b, -3), {}, columns),
        Step(aten.mul.Tensor, (rows, columns), {}, terms),
        Step(aten.sum.dim_IntList, (terms, [-2]), {}, step.result),
    ], step.outputs
