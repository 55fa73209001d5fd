"""What one example of a given size costs a batch, in memory and in time."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

from abreast_engine.programs.graph import Graph, Sizes, Step
from abreast_engine.programs.sizes import Size, evaluate

aten = torch.ops.aten

_CPU_BUFFER_BYTES = 4 * 2**20  # stays in cache, and the allocator reuses it without asking the system
_GPU_BUFFER_BYTES = 256 * 2**20
# Effort is counted in the multiplications of a linear layer, which are the cheapest.
_PER_ELEMENT = 32
_PER_SMALL_PRODUCT = 4


class Costs:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        values = [*graph.inputs, *(value for step in graph.steps for value in step.outputs)]
        self._buffers = {(*value.shape, value.dtype.itemsize) for value in values}
        self._efforts = Counter(_effort_of(step) for step in graph.steps if step.outputs and not step.is_view)
        # Each batch reads all the weights, so a model with more of them needs larger batches to pay for that.
        weight_bytes = sum(value.constant.nbytes for value in graph.constants if value.constant is not None)
        self._budget = max(
            _CPU_BUFFER_BYTES if device.type == "cpu" else _GPU_BUFFER_BYTES, weight_bytes // 8
        )

    def share(self, sizes: Sizes) -> float:
        """Of a batch, going by its largest buffer."""
        return max(1, *(_product(factors, sizes) for factors in self._buffers)) / self._budget

    def effort(self, sizes: Sizes) -> int:
        """Roughly in proportion to time, which attention makes grow faster than length."""
        return 1 + sum(count * _product(factors, sizes) for factors, count in self._efforts.items())


def _effort_of(step: Step) -> tuple[Size, ...]:
    shape = step.outputs[0].shape
    if step.op is aten.linear.default:
        return (*shape, step.args[0].shape[-1])
    if step.op is aten.convolution.default:
        return (*shape, *step.args[1].shape[1:])
    if step.op in (aten.matmul.default, aten.bmm.default, aten.mm.default):
        return (*shape, step.args[0].shape[-1], _PER_SMALL_PRODUCT)
    if step.op is aten.scaled_dot_product_attention.default:
        return (*shape, step.args[1].shape[-2], 2 * _PER_SMALL_PRODUCT)
    return (*shape, _PER_ELEMENT)


def _product(factors: Sequence[Size], sizes: Sizes) -> int:
    return math.prod([evaluate(factor, sizes) for factor in factors])
