"""Rewrites of a per-example graph that move work into its weights."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from abreast_engine.planning.simplifying import Replacement, consumers, rewritten, without_dead_steps
from abreast_engine.programs.graph import Graph, Step, Value

aten = torch.ops.aten

_PRODUCTS = (aten.matmul.default, aten.mm.default)
_FULL_PRECISION = (torch.float32, torch.float64)


def with_tuned_weights(graph: Graph) -> Graph:
    for rewrite in (_products_as_linears, _fold_padding, _fold_scales_and_shifts, _merge_linears):
        graph = rewrite(graph)
    return without_dead_steps(graph)


def constant_of(item: Any) -> Tensor | None:
    return item.constant if isinstance(item, Value) else None


def has_fixed_weights(step: Step) -> bool:
    """Whether the step is a linear layer or a convolution with a constant weight and a plain bias."""
    if step.op not in (aten.linear.default, aten.convolution.default):
        return False
    weight, bias = step.named("weight"), step.named("bias")
    if step.op is aten.convolution.default and step.named("transposed"):
        return False
    plain_bias = bias is None or (bias.constant is not None and bias.shape == weight.shape[:1])
    return weight.constant is not None and weight.ndim >= 2 and plain_bias


def _products_as_linears(graph: Graph) -> Graph:
    transposed: dict[Value, Value] = {}

    def convert(step: Step) -> Replacement:
        if step.op in _PRODUCTS:
            bias, (x, matrix) = None, step.args
        elif step.op is aten.addmm.default and not step.kwargs and step.args[0].ndim == 1:
            bias, x, matrix = step.args
        else:
            return None
        if matrix.constant is None or matrix.ndim != 2:
            return None
        weight = transposed.setdefault(matrix, Value.of(matrix.constant.t()))
        return [Step(aten.linear.default, (x, weight, bias), {}, step.result, step.line)], step.outputs

    return rewritten(graph, convert)


def _fold_padding(graph: Graph) -> Graph:
    """Equal borders of zeros become a convolution's own padding, which copies nothing."""
    made_by: dict[Value, Step] = {}

    def fold(step: Step) -> Replacement:
        made_by.update(dict.fromkeys(step.outputs, step))
        if step.op is not aten.convolution.default or not has_fixed_weights(step):
            return None
        pad, weight, own = made_by.get(step.args[0]), step.args[1].constant, step.named("padding")
        if pad is None or pad.op is not aten.constant_pad_nd.default or pad.named("value") != 0:
            return None
        amounts = [*pad.args[1], *[0] * (2 * len(own) - len(pad.args[1]))]
        plain = all(type(each) is int and each >= 0 for each in (*amounts, *own))
        spatial = len(amounts) == 2 * len(own) == 2 * weight.ndim - 4
        if not (plain and spatial and amounts[::2] == amounts[1::2]):
            return None
        # A kernel may skip its product with a border, and so miss the NaN of 0 * inf.
        if 0 in pad.args[0].shape or not weight.isfinite().all():
            return None
        padding = [a + b for a, b in zip(own, amounts[::-2], strict=True)]
        args = (pad.args[0], *step.args[1:4], padding, *step.args[5:])
        return [Step(step.op, args, {}, step.result, step.line)], step.outputs

    return rewritten(graph, fold)


def _fold_scales_and_shifts(graph: Graph) -> Graph:
    """(W x + b) * s + t is (s W) x + (s b + t). This is how batch norm disappears."""
    users = consumers(graph)
    layers: dict[Value, Step] = {}  # by result, if nothing else reads it

    def fold(step: Step) -> Replacement:
        if step.op in (aten.mul.Tensor, aten.add.Tensor) and not step.kwargs and step.args[0] in layers:
            step = _folded(layers[step.args[0]], step) or step
        if has_fixed_weights(step) and len(users.get(step.result, ())) == 1:
            layers[step.result] = step
        return [step], step.outputs

    return rewritten(graph, fold)


def _folded(layer: Step, step: Step) -> Step | None:
    weight, bias, operand = (
        layer.args[1].constant,
        constant_of(layer.named("bias")),
        constant_of(step.args[1]),
    )
    result = step.result
    if (
        operand is None
        or not operand.dtype == weight.dtype == result.dtype
        or result.dtype not in _FULL_PRECISION
    ):
        return None
    per_channel = (len(weight),) + (1,) * (weight.ndim - 2)
    if result.shape != layer.result.shape or operand.numel() != len(weight):
        return None
    if operand.shape[-len(per_channel) :] != per_channel:
        return None
    operand = operand.reshape(-1)
    if step.op is aten.add.Tensor:
        bias = operand if bias is None else bias + operand
    elif operand.isfinite().all():
        weight = weight * operand.reshape(*per_channel, 1)
        bias = None if bias is None else bias * operand
    else:
        return None
    args = (layer.args[0], Value.of(weight), None if bias is None else Value.of(bias), *layer.args[3:])
    return Step(layer.op, args, {}, result, layer.line)


def _merge_linears(graph: Graph) -> Graph:
    """Linear layers that read one input become one wider product, whose output is split."""
    siblings: dict[tuple[Value, bool], list[Step]] = defaultdict(list)
    for step in graph.steps:
        if step.op is aten.linear.default and has_fixed_weights(step):
            siblings[step.args[0], step.named("bias") is None].append(step)
    merged = {group[0].result: group for group in siblings.values() if len(group) > 1}
    absorbed = {step.result for group in merged.values() for step in group}

    def merge(step: Step) -> Replacement:
        if step.op is not aten.linear.default or step.result not in absorbed:
            return None
        if step.result not in merged:
            return [], step.outputs
        group = merged[step.result]
        weight, bias = (
            None
            if step.named(name) is None
            else Value.of(torch.cat([each.named(name).constant for each in group]))
            for name in ("weight", "bias")
        )
        widths = [each.result.shape[-1] for each in group]
        wide = Value(step.result.dtype, (*step.result.shape[:-1], sum(widths)))
        return [
            Step(aten.linear.default, (step.args[0], weight, bias), {}, wide, step.line),
            Step(
                aten.split_with_sizes.default,
                (wide, widths, -1),
                {},
                [each.result for each in group],
                step.line,
            ),
        ], step.outputs

    return rewritten(graph, merge)
