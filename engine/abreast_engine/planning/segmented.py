"""Ops that mix an example's positions, run once on all the examples of a batch with each kept to its own.

Operands and results are whole: a ragged value has its examples end to end, and any other has them along a new
first dim.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.batching.op_facts import tensors_in
from abreast_engine.planning.choosing import Contest
from abreast_engine.planning.recurring import recurring, saves_steps
from abreast_engine.planning.reductions import REDUCTIONS, Reduction, spread
from abreast_engine.planning.segments import Layout
from abreast_engine.planning.staging import TAKE_A_SHAPE, can_pack, ragged_dim
from abreast_engine.planning.weights import has_fixed_weights
from abreast_engine.programs.graph import Graph, Here, Step, Value
from abreast_engine.programs.indices import ALONG_A_DIM, with_indices
from abreast_engine.programs.recurrent import RECURRENT
from abreast_engine.programs.sizes import is_symbolic
from abreast_engine.registry import entry
from abreast_engine.rules.dims import pad_rank
from abreast_engine.rules.pointwise import HALVES, as_scalar_operand

aten = torch.ops.aten

Kernel = Callable[..., Any]  # (layout, *args, **kwargs)

_FEWEST_GROUPS = 4
_CPU_GROUP_ELEMENTS = 2**14  # past this, the calls for a group cost less than more passes over its memory
_LONGEST_SUM = 4096  # a segment is added up in order, which is less precise than torch's own way
_CONVOLUTION_ROUNDING = 256  # a kernel is built for each new length
# `_convolution`'s flags. cuDNN may work by FFT, which would carry one example's NaN into its neighbours.
_WITHOUT_CUDNN = False, False, False, False


class Segmented:
    """A stage that would otherwise run once for each group."""

    def __init__(self, graph: Graph, kernels: Sequence[Kernel]) -> None:
        self._graph, self._kernels = graph, kernels
        self._widths = {
            (value.shape[dim], math.prod(size for size in value.shape if isinstance(size, int)))
            for value in _values(graph)
            if (dim := ragged_dim(value)) is not None
        }
        self._sums = any(step.op in REDUCTIONS for step in graph.steps)
        self._convolves = any(step.op is aten.convolution.default for step in graph.steps)
        self._recurs_along = [step.args[0].shape[0] for step in graph.steps if step.op is RECURRENT]
        self._contests: dict[int, Contest] = defaultdict(Contest)  # by the size of a group, doubling

    @classmethod
    def of(cls, graph: Graph) -> "Segmented | None":
        if graph.is_random or any(x.symbols and ragged_dim(x) is None for x in _values(graph)):
            return None
        kernels = [kernel for step in graph.steps if (kernel := _kernel_for(step))]
        return cls(graph, kernels) if len(kernels) == len(graph.steps) else None

    def suits(self, layout: Layout) -> bool:
        if len(layout.counts) < _FEWEST_GROUPS:
            return False
        for size, _ in self._widths:
            lengths = layout[size].lengths
            if not lengths.all() or (self._sums and lengths.max() > _LONGEST_SUM):
                return False
        if self._recurs_along:
            return all(saves_steps(layout[size]) for size in self._recurs_along)
        largest = max(layout[size].total * width for size, width in self._widths)
        is_small = largest < _CPU_GROUP_ELEMENTS * len(layout.counts)
        return is_small or self._convolves or layout.device.type != "cpu"

    def race(self, layout: Layout) -> tuple[Contest, int] | None:
        """A wide recurrent layer may be faster by groups, for which the CPU has a fused kernel."""
        if not self._recurs_along or layout.device.type != "cpu":
            return None
        contest = self._contests[(sum(layout.counts) // len(layout.counts)).bit_length()]
        return contest, sum(layout[size].total for size in self._recurs_along)

    def __call__(self, layout: Layout, *inputs: Tensor) -> list[Tensor]:
        held = dict(zip(self._graph.inputs, inputs, strict=True))

        def real(item: Any) -> Any:
            if isinstance(item, Value):
                return held.get(item, item.constant)
            return layout.device if item is Here else item

        for step, kernel in zip(self._graph.steps, self._kernels, strict=True):
            call = step.mapped(real)
            held.update(zip(step.outputs, tensors_in(kernel(layout, *call.args, **call.kwargs)), strict=True))
        return [held[value] for value in self._graph.outputs]


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs, *(value for step in graph.steps for value in step.outputs)]


def _kernel_for(step: Step) -> Kernel | None:
    if can_pack(step) or step.op is aten.contiguous.default:
        return _packed(step)
    if len(step.outputs) != 1:
        return recurring(step)
    makers = (_broadcasting, _reducing, _slicing, _indexing, _convolving)
    return next((kernel for make in makers if (kernel := make(step))), None)


def _whole_shape(layout: Layout, value: Value) -> list[Any]:
    return [layout[size].total if is_symbolic(size) else size for size in value.shape]


def _packed(step: Step) -> Kernel:
    if step.op in TAKE_A_SHAPE:
        return lambda layout, x, /, *_, **__: step.op(x, _whole_shape(layout, step.result))
    return lambda layout, /, *args, **kwargs: step.op(*args, **kwargs)


def _broadcasting(step: Step) -> Kernel | None:
    """An operand that is not ragged is repeated for each of its example's positions."""
    out, dim = step.outputs[0], ragged_dim(step.outputs[0])
    is_pointwise = torch.Tag.pointwise in step.op.tags and step.op is not aten.masked_fill.Tensor
    is_plain = is_pointwise and entry(step.op).positions and not any(map(is_symbolic, step.arguments))
    operands = {i: x for i, x in enumerate(step.args) if isinstance(x, Value)}
    if dim is None or not (is_plain or step.op is aten.expand.default) or len(operands) != len(step.inputs):
        return None
    if any(x.shape[ragged] != out.shape[dim] for x in step.inputs if (ragged := ragged_dim(x)) is not None):
        return None
    dense, run = [i for i, x in operands.items() if x.constant is None and not x.symbols], _packed(step)
    if out.dtype in HALVES and any(
        not operands[i].ndim and operands[i].dtype is not out.dtype for i in dense
    ):
        return None  # alone, a 0-d factor is used without being rounded to half precision

    def kernel(layout: Layout, /, *args: Any, **kwargs: Any) -> Any:
        repeated = list(args)
        for i in dense:
            x = args[i]
            if not operands[i].ndim:
                x = as_scalar_operand(x, [(args[j], other.ndim) for j, other in operands.items()])
            repeated[i] = spread(pad_rank(x, out.ndim), layout[out.shape[dim]], dim)
        return run(layout, *repeated, **kwargs)

    return kernel


def _reducing(step: Step) -> Kernel | None:
    reduction = Reduction.of(step)
    return (lambda layout, x, /, *_, **__: reduction.run(x, layout)) if reduction else None


def _slicing(step: Step) -> Kernel | None:
    if step.op not in (aten.select.int, aten.slice.Tensor):
        return None
    source, out, selects = step.args[0], step.result, step.op is aten.select.int
    dim = ragged_dim(source)
    first, stride = (step.named("index"), 1) if selects else (step.named("start") or 0, step.named("step"))
    if dim is None or dim != step.named("dim") % source.ndim or is_symbolic(first) or is_symbolic(stride):
        return None

    def kernel(layout: Layout, x: Tensor, *_: Any, **__: Any) -> Tensor:
        segments = layout[source.shape[dim]]
        firsts = segments.starts + (first if first >= 0 else np.maximum(segments.lengths + first, 0))
        if out.symbols:
            return x.index_select(dim, layout[out.shape[dim]].counting_from(firsts, stride))
        places = firsts if selects else firsts[:, None] + stride * np.arange(out.shape[dim])
        return x[(slice(None),) * dim + (segments.tensor(places),)].movedim(dim, 0)

    return kernel


def _indexing(step: Step) -> Kernel | None:
    """Indices into an example's own ragged dim, such as a graph's edges, are moved to where it lies."""
    source = step.args[0]
    dim = ragged_dim(source) if isinstance(source, Value) else None
    if dim is None or any(x.constant is not None for x in step.inputs):
        return None
    if step.op is aten.index.Tensor and len(step.inputs) == 2 and len(step.args[1]) == dim + 1:
        index = step.args[1][dim]
    elif step.op.overloadpacket.__name__ in ALONG_A_DIM and step.args[1] % source.ndim == dim:
        index, *written = step.inputs[1:]
        if ragged_dim(index) != min(dim, index.ndim - 1) or any(ragged_dim(x) != dim for x in written):
            return None
        if any(x.shape[dim] not in index.shape for x in written):
            return None
    else:
        return None
    if (
        index is None
        or index.dtype not in (torch.int64, torch.int32)
        or any(map(is_symbolic, step.arguments))
    ):
        return None
    along = ragged_dim(index)

    def kernel(layout: Layout, /, *args: Any, **kwargs: Any) -> Any:
        segments = layout[source.shape[dim]]

        def moved(indices: Tensor, _: int, wraps: bool) -> Tensor:
            bounds = segments.tensor(np.stack([segments.starts, segments.lengths]))
            if along is not None:
                bounds = bounds.index_select(1, layout[index.shape[along]].owners)
            starts, lengths = bounds.view(2, -1, *[1] * (indices.ndim - (along or 0) - 1))
            indices = torch.where(indices < 0, indices + lengths, indices) if wraps else indices
            if ((indices < 0) | (indices >= lengths)).any():
                raise IndexError("an index is out of range")
            return torch.add(indices, starts)

        out = step.op(*with_indices(step.op, args, moved) or (), **kwargs)
        return out.movedim(dim, 0) if along is None else out

    return kernel


def _convolving(step: Step) -> Kernel | None:
    """The examples are set apart by zeros, as many as each would be padded with alone."""
    if step.op is not aten.convolution.default or not has_fixed_weights(step):
        return None
    source, out = step.args[0], step.result
    if (source.ndim, ragged_dim(source), ragged_dim(out)) != (3, 2, 2):
        return None
    if out.dtype in HALVES:  # oneDNN reads channels in pairs, so a last odd one takes in the next position
        return None
    (stride,), (padding,), (dilation,) = map(step.named, ("stride", "padding", "dilation"))
    options = [1, stride], [0, 0], [1, dilation], False, [0, 0], step.named("groups"), *_WITHOUT_CUDNN

    def kernel(layout: Layout, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any, **__: Any) -> Tensor:
        segments = layout[source.shape[2]]
        slots = -(-(segments.lengths + 2 * padding) // stride)  # in positions of the result
        firsts, length = np.cumsum(slots) - slots, int(slots.sum()) * stride
        apart = x.new_zeros(x.shape[0], length + -length % _CONVOLUTION_ROUNDING, x.shape[1])
        apart.index_copy_(1, segments.counting_from(firsts * stride + padding), x.mT)
        # [N, T, C] is an image of height 1 with its channels last.
        result: Tensor = aten._convolution(apart[:, None].movedim(3, 1), weight[:, :, None], bias, *options)
        return result[:, :, 0].mT.index_select(1, layout[out.shape[2]].counting_from(firsts)).mT

    return kernel if not any(map(is_symbolic, step.arguments)) else None
