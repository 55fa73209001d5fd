"""Splits a graph into stages by how each step can run on examples of different sizes."""

import enum
from dataclasses import dataclass

import torch

from abreast_engine.planning.attention import is_plain_self_attention
from abreast_engine.programs.graph import Graph, Step, Value, leaves, unique
from abreast_engine.programs.sizes import is_symbolic
from abreast_engine.registry import ENTRIES

aten = torch.ops.aten

# Worth gathering the groups for. Other steps are packed only if an input already is.
_COSTLY = {
    aten.linear.default, aten.matmul.default, aten.mm.default, aten.embedding.default,
    aten.layer_norm.default, aten.native_layer_norm.default,
}  # fmt: skip
TAKE_A_SHAPE = (aten.reshape.default, aten.expand.default)


class Mode(enum.Enum):
    PACKED = "packed"  # once, on the examples concatenated along their ragged dim
    ATTENTION = "packed attention"  # each example's positions attend to each other alone
    GROUPED = "per group"  # batched, once for each set of examples whose shapes are equal
    SHARED = "per length"  # it depends on sizes alone, so its results are kept for later batches
    DENSE = "batched"  # once: nothing in it is ragged


@dataclass(eq=False)
class Part:
    mode: Mode
    graph: Graph


def ragged_dim(value: Value) -> int | None:
    """The dim whose size differs between examples, if there is exactly one."""
    dims = [dim for dim, size in enumerate(value.shape) if is_symbolic(size)]
    return dims[0] if len(dims) == 1 else None


def split_into_parts(graph: Graph) -> tuple[list[Part], set[Value]]:
    """The parts in running order, and the values that depend on sizes alone and so are shared by a group."""
    modes: dict[Step, Mode] = {}
    packed = {value for value in graph.inputs if ragged_dim(value) is not None}
    shared: set[Value] = set()
    for step in graph.steps:
        operands = [value for value in step.inputs if value.constant is None]
        if not any(value.symbols for value in (*operands, *step.outputs)) and not any(
            map(is_symbolic, step.arguments)
        ):
            modes[step] = Mode.DENSE
        elif is_plain_self_attention(step):
            modes[step] = Mode.ATTENTION
            packed.update(step.outputs)
        elif can_pack(step) and (step.op in _COSTLY or not packed.isdisjoint(operands)):
            modes[step] = Mode.PACKED
            packed.update(step.outputs)
        elif shared.issuperset(operands) and not step.is_random:
            modes[step] = Mode.SHARED
            shared.update(step.outputs)
        else:
            modes[step] = Mode.GROUPED
    runs = _schedule(graph, modes)
    needed, parts = set(graph.outputs), []
    for mode, steps in reversed(runs):
        made = [value for step in steps for value in step.outputs]
        own = set(made)
        inputs = unique(x for step in steps for x in step.inputs if x.constant is None and x not in own)
        parts.append(Part(mode, Graph(inputs, steps, [value for value in made if value in needed])))
        needed.update(inputs)
    return parts[::-1], shared


def _schedule(graph: Graph, modes: dict[Step, Mode]) -> list[tuple[Mode, list[Step]]]:
    """Each step joins the earliest run of its mode that comes no sooner than its inputs."""
    runs: list[tuple[Mode, list[Step]]] = []
    made_in: dict[Value, int] = {}
    for step in graph.steps:
        earliest = max((made_in.get(value, 0) for value in step.inputs), default=0)
        index = next((i for i in range(earliest, len(runs)) if runs[i][0] is modes[step]), len(runs))
        if index == len(runs) or modes[step] is Mode.ATTENTION:
            index = len(runs)
            runs.append((modes[step], []))
        runs[index][1].append(step)
        made_in.update(dict.fromkeys(step.outputs, index))
    return runs


def can_pack(step: Step) -> bool:
    known = ENTRIES.get(step.op)
    dims = {ragged_dim(value) for value in step.outputs}
    if known is None or known.positions is None or len(dims) != 1 or (dim := dims.pop()) is None:
        return False
    out = step.outputs[0]
    if step.op not in TAKE_A_SHAPE and any(map(is_symbolic, step.arguments)):
        return False
    lined_up = known.positions(dim, out, *step.args, **step.kwargs)
    if lined_up is None:
        return False
    ragged = [
        (value, source)
        for argument, sources in zip(step.args, lined_up, strict=False)
        for value, source in zip(leaves(argument), leaves(sources), strict=False)
        if isinstance(value, Value) and value.constant is None
    ]
    # Every operand but the constants must be ragged along the very dim that lines up.
    return len(ragged) == sum(value.constant is None for value in step.inputs) and all(
        source is not None and source == ragged_dim(value) and value.shape[source] == out.shape[dim]
        for value, source in ragged
    )
