"""Gives each linear layer and convolution on the CPU a second kernel, fused with the steps that follow it."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast_engine.planning.choosing import Contest
from abreast_engine.planning.simplifying import (
    Replacement,
    consumers,
    producers,
    reshape_step,
    rewritten,
    simplified,
)
from abreast_engine.planning.weights import constant_of, has_fixed_weights
from abreast_engine.programs.graph import Graph, Step, Value
from abreast_engine.torch_private import onednn
from abreast_engine.torch_private.ops import direct_call

aten = torch.ops.aten

# oneDNN's ReLU turns NaN into 0, so ReLU runs after the kernel, in place.
_ACTIVATIONS = {aten.gelu.default: "gelu", aten.silu.default: "swish", aten.tanh.default: "tanh"}
_FUSABLE = (*_ACTIVATIONS, aten.relu.default, aten.add.Tensor)
_FEWEST_RUNS = 5  # a layer's first runs meet cold memory, and a wrong choice would halve its speed for good


class Layer:
    """A linear layer or convolution; then perhaps a sum with a second operand; then perhaps an activation."""

    def __init__(self, layer: Step, adds: bool, activation: Step | None) -> None:
        self.layer, self.adds, self.activation = layer, adds, activation
        self.weight_count = math.prod(layer.args[1].shape)
        self.is_settled = True  # at every size that it has met since this was last set
        self._weights: list[Any] = [constant_of(layer.named(name)) for name in ("weight", "bias")]
        self._op, self._options = direct_call(layer.op), layer.args[3:]
        self._relu = bool(activation and activation.op is aten.relu.default)
        self._fused = None if self._relu else activation
        self._candidates: list[Callable[..., Any]] = [self._onednn_on_first_use, self._plain]
        kind = self._fused and self._fused.op
        self._contests = _contests(layer.op, layer.args[1].shape, repr(self._options), adds, kind)
        self._winner: int | None = None

    @property
    def prefers_onednn(self) -> bool:
        """At the size that it last met."""
        return self._winner == 0

    def __call__(self, x: Tensor, *other: Tensor) -> Any:
        size, contest = x.numel(), self._contests[torch.get_num_threads()]
        winner = self._winner = contest.winners.get(size.bit_length()) if size else 1
        if winner is None:
            self.is_settled = False
            if self._candidates[0] == self._onednn_on_first_use:
                self._pack()  # which is no part of the kernel's time
            out = contest.run(self._candidates, size, x, *other)
        else:
            out = self._candidates[winner](x, *other)
        return out.relu_() if self._relu else out

    def _plain(self, x: Tensor, other: Tensor | None = None) -> Any:
        out = self._op(x, *self._weights, *self._options)
        if other is not None:
            out = out.add_(other)
        return self._fused.op(out, **self._fused.kwargs) if self._fused else out

    def _onednn_on_first_use(self, *operands: Tensor) -> Any:
        self._pack()
        return self._candidates[0](*operands)

    def _pack(self) -> None:
        activation = onednn.NO_ACTIVATION
        if self._fused:
            variant = self._fused.named("approximate") if self._fused.op is aten.gelu.default else ""
            activation = _ACTIVATIONS[self._fused.op], variant
        weight, bias = self._weights
        if self.layer.op is aten.linear.default:
            self._candidates[0] = onednn.linear(weight, bias, activation, self.adds)
        else:
            options = map(self.layer.named, ("padding", "stride", "dilation", "groups"))
            self._candidates[0] = onednn.convolution(weight, bias, activation, self.adds, *options)


@functools.lru_cache(maxsize=1024)
def _contests(*kind: Any) -> dict[int, Contest]:
    """By count of threads, which a lane has fewer of. Layers of one kind and size share their timings."""
    return defaultdict(lambda: Contest(fewest_runs=_FEWEST_RUNS))


def with_kernels(graph: Graph, device: torch.device) -> Graph:
    if not onednn.available():
        return graph
    graph = simplified(_reshapes_last(graph), device)
    users = consumers(graph)
    layers: dict[Value, Step] = {}  # by result, if nothing else reads it

    def fuse(step: Step) -> Replacement:
        step = _started(step) or _extended(step, layers) or step
        if isinstance(step.op, Layer) and len(users.get(step.result, ())) == 1:
            layers[step.result] = step
        return [step], step.outputs

    return simplified(rewritten(graph, fuse), device)


def _started(step: Step) -> Step | None:
    if not has_fixed_weights(step) or step.result.dtype is not torch.float32 or 0 in step.args[1].shape:
        return None
    if step.args[1].ndim != (2 if step.op is aten.linear.default else 4) or step.args[0].ndim < 2:
        return None
    return Step(Layer(step, False, None), step.args[:1], {}, step.result, step.line)


def _extended(step: Step, layers: dict[Value, Step]) -> Step | None:
    """The layer that feeds `step`, with `step` made part of it."""
    fed = [x for x in step.inputs if x in layers and layers[x].op.activation is None]
    if step.op not in _FUSABLE or not fed:
        return None
    before = layers[fed[-1]]
    layer = before.op
    if step.op is aten.add.Tensor:
        others = [x for x in step.inputs if x is not fed[-1]]
        if (
            layer.adds
            or step.kwargs
            or [(x.dtype, x.shape) for x in others] != [(fed[-1].dtype, fed[-1].shape)]
        ):
            return None
        return Step(Layer(layer.layer, True, None), (*before.args, *others), {}, step.result, before.line)
    if layer.adds and step.op is not aten.relu.default:
        return None
    return Step(Layer(layer.layer, layer.adds, step), before.args, {}, step.result, before.line)


def _reshapes_last(graph: Graph) -> Graph:
    """Moves reshapes past the elementwise steps that could be fused with what came before them."""
    made_by = producers(graph)

    def source_of(value: Value) -> Value:
        step = made_by.get(value)
        return source_of(step.args[0]) if step and step.op is aten.reshape.default else value

    def move(step: Step) -> Replacement:
        moved = [step]
        if step.op in _FUSABLE and all(x.shape == step.result.shape for x in step.inputs):
            shapes = {source_of(x).shape for x in step.inputs}
            if len(shapes) == 1 and step.result.shape not in shapes:
                inner = step.mapped(lambda x: source_of(x) if isinstance(x, Value) else x)
                inner.result = Value(step.result.dtype, shapes.pop())
                moved = [inner, reshape_step(inner.result, step.result, step.line)]
        made_by.update((value, each) for each in moved for value in each.outputs)
        return moved, step.outputs

    return rewritten(graph, move)
