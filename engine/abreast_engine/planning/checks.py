"""Moves a graph's index checks and assertions out of its kernels, and into one flag.

A failed check in a CUDA kernel poisons the process, and one in a fused CPU kernel ends it.
"""

from typing import Any

import torch

from abreast_engine.planning.simplifying import Replacement, rewritten
from abreast_engine.programs.graph import Graph, Step, Value
from abreast_engine.programs.indices import ASSERTIONS, with_indices
from abreast_engine.programs.sizes import Formula
from abreast_engine.torch_private.ops import Op

aten = torch.ops.aten


def with_deferred_checks(graph: Graph) -> tuple[Graph, bool]:
    """Clamps indices and drops assertions. If there were any, a last output says if all were in order."""
    verdicts: list[Value] = []

    def defer(step: Step) -> Replacement:
        steps: list[Step] = []

        def add(op: Op, *args: Any, like: Value | None = None, dtype: torch.dtype = torch.bool) -> Value:
            result = Value(dtype, like.shape if like else ())
            steps.append(Step(op, args, {}, result, step.line))
            return result

        def note(holds: Value) -> None:
            verdict = add(aten.all.default, holds)
            verdicts.append(add(aten.logical_and.default, verdicts[-1], verdict) if verdicts else verdict)

        def clamped(index: Value, size: Any, wraps: bool) -> Value:
            low = _formula("mul", -1, size) if wraps else 0
            safe = add(
                aten.clamp.default, index, low, _formula("add", -1, size), like=index, dtype=index.dtype
            )
            note(add(aten.eq.Tensor, safe, index, like=index))
            return safe

        if step.op in ASSERTIONS:
            note(step.args[0])
        elif step.op is aten._linalg_check_errors.default:
            note(add(aten.eq.Scalar, step.args[0], 0, like=step.args[0]))
        elif isinstance(step.op, Op) and (args := with_indices(step.op, step.args, clamped)):
            steps.append(Step(step.op, args, step.kwargs, step.result, step.line))
        else:
            return None
        return steps, step.outputs

    checked = rewritten(graph, defer)
    checked.outputs += verdicts[-1:]
    return checked, bool(verdicts)


def is_deferrable(step: Step) -> bool:
    if step.op in (*ASSERTIONS, aten._linalg_check_errors.default):
        return True
    sizes: list[Any] = []
    return (
        with_indices(step.op, step.args, lambda _, size, __: sizes.append(size)) is not None
        and 0 not in sizes
    )


def _formula(function: str, number: int, size: Any) -> Any:
    if isinstance(size, int):
        return number * size if function == "mul" else number + size
    return Formula(function, (number, size))
