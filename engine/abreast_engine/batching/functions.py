"""Gives an `autograd.Function` its twin in autograd's graph on the values.

Nothing intercepts `apply`, so the level notices the first op of the forward, and keeps what each op returns
until `apply` has. It then records one node on the values, whose backward is the function's own, under a new
vmap. A call that does not fit leaves a gap in the history; see gradients.py.
"""

import inspect
from dataclasses import dataclass, field
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.gradients import note_gap, tracked_outside
from abreast_engine.batching.level import Level
from abreast_engine.batching.op_facts import tensors_in
from abreast_engine.batching.tensor import BatchedTensor, is_batched, value_of
from abreast_engine.torch_private.dispatch import pop_mode, push_mode, top_mode
from abreast_engine.torch_private.nests import tree_leaves, tree_map
from abreast_engine.torch_private.transforms import (
    applied,
    apply_frames,
    function_of,
    output_count,
    running_function,
    transforms_off,
    wraps_custom_op,
)

# What a context may hold besides tensors: nothing that could hide one.
_PLAIN = (int, float, complex, str, type(None), type, slice, torch.dtype, torch.device, torch.Size)


@dataclass(slots=True)
class Application:
    """A call of `apply` that the values' graph does not show yet."""

    frame: FrameType
    function: Any
    inputs: tuple[Any, ...]
    results: list[Tensor] = field(default_factory=list)  # of its ops


def check_forward(level: Level, args: tuple[Any, ...]) -> bool:
    """Called inside the forward of an `autograd.Function`. Returns whether to record the op all the same."""
    if level.application is not None:
        return False
    name, variables = running_function()
    if wraps_custom_op(name) and not level.transforms:
        return True  # the op brings its own backward to the values
    if level.transforms or level.in_dual_level:
        level.run_alone(f"{name}.apply", "its own derivative must run for each example")
    for frame in reversed(apply_frames()):
        function, inputs = applied(frame)
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if any(type(x) is BatchedTensor and x.level.depth > level.depth for x in tensors):
            return False  # that level decides
        if _needs_twin(level, tensors):
            level.application, level.has_history = Application(frame, function, inputs), True
            level.pending.append(lambda _: _settle(level))
            return False
    if _needs_twin(level, tensors_in([variables, args])):
        _leave_gap(level, name)
    return False


def _needs_twin(level: Level, tensors: list[Tensor]) -> bool:
    return any(tracked_outside(level, x) for x in tensors) and any(is_batched(x, level) for x in tensors)


def _leave_gap(level: Level, name: str) -> None:
    note_gap(level, f"{name}.apply", "its own backward must run for each example")


def note_result(level: Level, application: Application, result: Any) -> None:
    if application.frame in apply_frames():
        application.results += tensors_in(result)
    else:  # code outside Python has got ahead of the twin
        _leave_gap(level, application.function.__name__)


def _settle(level: Level) -> bool:
    application: Application = level.application
    if application.frame in apply_frames():
        return False
    level.application = None
    found = [x for x in application.results if x.requires_grad and function_of(x) is application.function]
    if found and not _record_twin(level, application, {x.output_nr: x for x in found}):
        _leave_gap(level, application.function.__name__)
    return True


def _record_twin(level: Level, application: Application, found: dict[int, Any]) -> bool:
    outputs, inputs, function = [found[i] for i in sorted(found)], application.inputs, application.function
    node = outputs[0].grad_fn
    state = {**vars(node), "needs_input_grad": node.needs_input_grad}
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    given = set(map(id, inputs))

    def is_own_result(y: Any) -> bool:
        # The twin's forward has no op, so a level further out would not notice it.
        plain = is_batched(y, level) and type(y.value) is not BatchedTensor
        return plain and y.grad_fn is node and id(y) not in given

    def survives_the_run(x: Any) -> bool:
        if not isinstance(x, Tensor):
            return isinstance(x, _PLAIN)
        return not x.requires_grad or id(x) in given or x.grad_fn is node  # else it has a graph of its own

    enclosed = tree_leaves(inspect.getclosurevars(inspect.unwrap(backward)).nonlocals)
    if not (
        top_mode() is level.mode
        and (len(inputs), len(outputs)) == (len(node.needs_input_grad), output_count(node))
        and all(map(is_own_result, outputs))
        and all(map(survives_the_run, tree_leaves((node.saved_tensors, state))))
        and not any(type(x) is BatchedTensor for x in enclosed)
    ):
        return False
    nest = inputs, node.saved_tensors, state, outputs
    pop_mode()
    try:
        with transforms_off(), level.outside(), torch.enable_grad():
            values = tree_map(lambda x: value_of(x) if is_batched(x, level) else x, nest)
            dims = tree_map(lambda x: x.bdim if is_batched(x, level) else None, nest)
            wanted = [
                (position, x.shape, x.dtype, dims[0][position])
                for position, x in enumerate(inputs)
                if isinstance(x, Tensor) and values[0][position].requires_grad
            ]
            options = {"randomness": level.call.randomness, "fallback": level.call.fallback}
            twin = _Twin.apply(  # type: ignore[no-untyped-call]
                _Record(backward, len(inputs), wanted, dims[1:], options),
                values[1:],
                *(values[0][position] for position, *_ in wanted),
            )
    finally:
        push_mode(level.mode)
    for output, value in zip(outputs, twin, strict=True):
        output.value = value
    return True


@dataclass(slots=True)
class _Record:
    backward: Any
    input_count: int
    wanted: list[tuple[int, torch.Size, torch.dtype, int | None]]  # position, shape, dtype and batch dim
    dims: Any  # of the saved tensors, the rest of the context and the outputs
    options: dict[str, Any]


class _Twin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: _Record, values: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        saved, ctx.state, outputs = values
        ctx.record = record
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        from abreast_engine.batching.vmap import vmap  # which imports this module

        record: _Record = ctx.record
        given: set[int] = set()

        def for_one_example(saved: Any, state: Any, grads: Any) -> list[Tensor]:
            slopes = record.backward(SimpleNamespace(saved_tensors=saved, **state), *grads)
            slopes = slopes if isinstance(slopes, tuple) else (slopes,)
            if len(slopes) < record.input_count or any(x is not None for x in slopes[record.input_count :]):
                raise RuntimeError(
                    f"{record.backward.__qualname__} returned an incorrect number of gradients "
                    f"(expected {record.input_count}, got {len(slopes)})"
                )
            given.update(i for i, slope in enumerate(slopes) if slope is not None)
            return [
                grads[0].new_zeros(shape, dtype=dtype) if slopes[i] is None else slopes[i].sum_to_size(shape)
                for i, shape, dtype, _ in record.wanted
            ]

        batched = vmap(for_one_example, record.dims, **record.options)
        pairs = zip(batched(ctx.saved_tensors, ctx.state, list(grads)), record.wanted, strict=True)
        return (
            None,
            None,
            *(
                None if i not in given else x.sum(0) if dim is None else x.movedim(0, dim)
                for x, (i, _, _, dim) in pairs
            ),
        )
