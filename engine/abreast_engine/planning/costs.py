"""What one example of a given size costs a batch, in memory and in time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch

from abreast_engine.programs.graph import Graph, Step
from abreast_engine.programs.sizes import Size, is_symbolic

aten = torch.ops.aten

_Terms = dict[tuple[Size, ...], int]  # the fixed factor of each product of varying sizes

_CPU_BUFFER_BYTES = 4 * 2**20  # stays in cache, and the allocator reuses it without asking the system
_GPU_BUFFER_BYTES = 256 * 2**20
# Effort is counted in the multiplications of a linear layer, which are the cheapest.
_PER_ELEMENT = 32
_PER_SMALL_PRODUCT = 4


class Costs:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        values = [*graph.inputs, *(value for step in graph.steps for value in step.outputs)]
        self.sizes = list(dict.fromkeys(size for x in values for size in x.shape if is_symbolic(size)))
        self._buffers = _terms(((*value.shape, value.dtype.itemsize) for value in values), max)
        self._efforts = _terms(
            (_effort_of(each) for each in graph.steps if each.outputs and not each.is_view), sum
        )
        # Each batch reads all the weights, so a model with more of them needs larger batches to pay for that.
        weight_bytes = sum(value.constant.nbytes for value in graph.constants if value.constant is not None)
        self._budget = max(
            _CPU_BUFFER_BYTES if device.type == "cpu" else _GPU_BUFFER_BYTES, weight_bytes // 8
        )

    def share(self, lengths: Mapping[Size, int]) -> float:
        """Of a batch, going by its largest buffer."""
        return max([1, *_evaluated(self._buffers, lengths)]) / self._budget

    def effort(self, lengths: Mapping[Size, int]) -> int:
        """Roughly in proportion to time, which attention makes grow faster than length."""
        return 1 + sum(_evaluated(self._efforts, lengths))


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


def _terms(products: Iterable[tuple[Size, ...]], combine: Callable[[list[int]], int]) -> _Terms:
    fixed = defaultdict(list)
    for factors in products:
        number = math.prod(factor for factor in factors if isinstance(factor, int))
        fixed[tuple(filter(is_symbolic, factors))].append(number)
    return {sizes: combine(numbers) for sizes, numbers in fixed.items()}


def _evaluated(terms: _Terms, lengths: Mapping[Size, int]) -> list[int]:
    return [math.prod(map(lengths.__getitem__, sizes), start=number) for sizes, number in terms.items()]
