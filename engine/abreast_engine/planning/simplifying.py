"""Rewrites that take work out of any graph: constant folding, repeated steps, needless views, dead steps."""

from collections.abc import Callable
from typing import Any

import torch

from abreast_engine.batching.op_facts import tensors_in
from abreast_engine.programs.graph import Graph, Here, Step, Value, expect, map_leaves
from abreast_engine.programs.sizes import is_symbolic
from abreast_engine.torch_private.ops import Op

aten = torch.ops.aten

# None keeps the step. Otherwise: the steps to run in its place, and the values that stand for its outputs.
Replacement = tuple[list[Step], list[Value]] | None

_SAME_IF_SHAPE_IS = (aten.reshape.default, aten.expand.default, aten.slice.Tensor, aten.clone.default)
_FAIL_ON_FLOATS = ("linalg", "cholesky", "binary_cross_entropy", "histc")
_FAIL_ON_INTEGERS = ("div", "floor_divide", "remainder", "fmod")


def rewritten(graph: Graph, rewrite: Callable[[Step], Replacement]) -> Graph:
    renamed: dict[Value, Value] = {}

    def rename(item: Any) -> Any:
        return renamed.get(item, item) if isinstance(item, Value) else item

    steps = []
    for original in graph.steps:
        step = original.mapped(rename)
        replacement, values = rewrite(step) or ([step], step.outputs)
        steps += replacement
        renamed.update(zip(step.outputs, values, strict=True))
    return Graph(graph.inputs, steps, map_leaves(rename, graph.outputs), graph.guards)


def fold_constants(graph: Graph, device: torch.device) -> Graph:
    def fold(step: Step) -> Replacement:
        known = all(value.constant is not None for value in step.inputs)
        if (
            not known
            or not isinstance(step.op, Op)
            or step.is_random
            or any(map(is_symbolic, step.arguments))
        ):
            return None
        real = step.mapped(lambda x: x.constant if isinstance(x, Value) else device if x is Here else x)
        return [], [Value.of(tensor) for tensor in tensors_in(step.op(*real.args, **real.kwargs))]

    return rewritten(graph, fold)


def conditions_as_output(graph: Graph) -> Graph:
    """Replaces the guard steps with one more output, which is true if all of them hold."""
    steps, holds = [], None
    for step in graph.steps:
        if step.op is not expect:
            steps.append(step)
        elif holds is None:
            holds = step.args[0]
        else:
            steps.append(Step(aten.logical_and.default, (holds, step.args[0]), {}, Value(), step.line))
            holds = steps[-1].result
    return Graph(graph.inputs, steps, graph.outputs + ([holds] if holds else []), graph.guards)


def simplified(graph: Graph, device: torch.device) -> Graph:
    """For a graph whose shapes are known."""
    return without_dead_steps(_without_repeats(_without_needless_views(fold_constants(graph, device))))


def producers(graph: Graph) -> dict[Value, Step]:
    return {value: step for step in graph.steps for value in step.outputs}


def consumers(graph: Graph) -> dict[Value, list[Step | None]]:
    """None stands for the graph's outputs."""
    found: dict[Value, list[Step | None]] = {}
    for step in graph.steps:
        for value in step.inputs:
            found.setdefault(value, []).append(step)
    for value in graph.outputs:
        found.setdefault(value, []).append(None)
    return found


def reshape_step(source: Value, result: Value, line: str) -> Step:
    return Step(aten.reshape.default, (source, list(result.shape)), {}, result, line)


def _without_needless_views(graph: Graph) -> Graph:
    """Makes each step that keeps the order of elements a reshape, and each chain of those a single one."""
    sources: dict[Value, Value] = {}

    def simplify(step: Step) -> Replacement:
        if step.op is aten.cat.default:  # a cache of keys and values starts out empty
            kept = [x for x in step.args[0] if x.shape != (0,) or x.dtype != step.result.dtype]
            if len(kept) == 1 and kept[0].dtype == step.result.dtype:
                return [], kept
        if not _keeps_order(step):
            return None
        source = sources.get(step.args[0], step.args[0])
        if source.shape == step.result.shape:
            return [], [source]
        sources[step.result] = source
        return [reshape_step(source, step.result, step.line)], step.outputs

    return rewritten(graph, simplify)


def _keeps_order(step: Step) -> bool:
    if not isinstance(step.result, Value) or not step.args or not isinstance(step.args[0], Value):
        return False
    before, after = ([size for size in x.shape if size != 1] for x in (step.args[0], step.result))
    if step.op is aten._to_copy.default:
        return bool(step.args[0].dtype == step.result.dtype)
    if step.op in (aten.t.default, aten.transpose.int):
        first, second = sorted(dim % max(step.result.ndim, 1) for dim in step.args[1:] or (0, -1))
        return sum(size != 1 for size in step.result.shape[first : second + 1]) <= 1
    if step.op is aten.permute.default:
        moved = [dim % step.result.ndim for dim in step.args[1] if step.args[0].shape[dim] != 1]
        return moved == sorted(moved)
    if step.op is aten.select.int:
        return bool(step.args[0].shape[step.args[1]] == 1)
    if step.op is aten.constant_pad_nd.default:
        return all(amount == 0 for amount in step.args[1])
    if step.op is aten.slice.Tensor:
        return bool(step.args[0].shape == step.result.shape)
    return step.op is aten.reshape.default or (step.op in _SAME_IF_SHAPE_IS and before == after)


def _without_repeats(graph: Graph) -> Graph:
    seen: dict[Any, list[Value]] = {}

    def key_of(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return tuple(map(key_of, item))
        return repr(item) if isinstance(item, int | float | complex) else item  # 1, 1.0 and True differ

    def reuse(step: Step) -> Replacement:
        if step.is_random:
            return None
        key = step.op, key_of(step.args), key_of(sorted(step.kwargs.items()))
        if key in seen:
            return [], seen[key]
        seen[key] = step.outputs
        return None

    return rewritten(graph, reuse)


def without_dead_steps(graph: Graph) -> Graph:
    """A step whose result is unused stays if it can raise, since the example alone would get that error."""
    needed, steps = set(graph.outputs), []
    for step in reversed(graph.steps):
        if not needed.isdisjoint(step.outputs) or can_raise(step):
            needed.update(step.inputs)
            steps.append(step)
    return Graph(graph.inputs, steps[::-1], graph.outputs, graph.guards)


def can_raise(step: Step) -> bool:
    """Whether some values of its inputs, as opposed to their shapes, make the step fail."""
    if not isinstance(step.op, Op) or not step.inputs or step.is_view:
        return False
    name = step.op.overloadpacket.__name__
    if not step.outputs or step.is_random or step.op.namespace != "aten":
        return True
    if torch.Tag.pointwise in step.op.tags or name == "floor_divide":
        return name in _FAIL_ON_INTEGERS and not step.outputs[0].dtype.is_floating_point
    takes_indices = any(
        kind in name for kind in ("index", "gather", "scatter", "embedding", "take", "loss", "put")
    )
    has_integers = any(not x.dtype.is_floating_point and x.constant is None for x in step.inputs)
    return (takes_indices and has_integers) or any(kind in name for kind in _FAIL_ON_FLOATS)
