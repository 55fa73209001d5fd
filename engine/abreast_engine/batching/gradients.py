"""Gradients, and the cases in which a batched run would get them wrong.

Autograd records twice. Its graph on the wrappers serves gradients taken inside the function. Its graph on the
values serves `backward()` on vmap's result. Python code in the first graph leaves a gap in the second,
unless functions.py can fill it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.level import Level
from abreast_engine.batching.op_facts import tensors_in
from abreast_engine.batching.tensor import BatchedTensor, is_batched, memory_of
from abreast_engine.errors import user_line
from abreast_engine.torch_private.transforms import (
    saved_tensors_are_hooked,
    without_transforms,
)


class _Argument(torch.autograd.Function):
    """Makes a wrapper the result of an op, since a leaf that needs gradients cannot be changed in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, wrapper: list[Tensor]) -> Tensor:
        return wrapper.pop()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        return None, None


def mirror_requires_grad(wrapper: BatchedTensor) -> None:
    if wrapper.value.is_leaf:
        wrapper.requires_grad_()
    else:
        with torch.enable_grad():  # the function may turn gradients back on
            _Argument.apply(torch.empty(0, requires_grad=True), [wrapper])  # type: ignore[no-untyped-call]


def tracked_outside(level: Level, tensor: Tensor) -> bool:
    """Whether a gradient through vmap could reach `tensor`."""
    while type(tensor := without_transforms(tensor)) is BatchedTensor and tensor.level.depth >= level.depth:
        tensor = tensor.value
    return tensor.requires_grad


def check_recording(level: Level, args: tuple[Any, ...]) -> None:
    level.grad_was_on = True
    if saved_tensors_are_hooked() and any(tracked_outside(level, tensor) for tensor in tensors_in(args)):
        level.run_alone("checkpointing", "its hooks on saved tensors would see both of autograd's graphs")


def register_hook(level: Level, func: Any, tensor: Tensor, hook: Any) -> Any:
    if tracked_outside(level, tensor):
        note_gap(level, "register_hook()", "the hook must see each example's gradient")
    return func(tensor, hook)


def note_gap(level: Level, what: str, cause: str) -> None:
    level.history_gap = level.history_gap or (what, cause, user_line())


def check_results(level: Level, results: list[Any]) -> None:
    """A gap in the values' history matters only if a gradient can come back in through a result."""
    if level.history_gap and any(tensor.requires_grad for tensor in tensors_in(results)):
        what, cause, line = level.history_gap
        level.run_alone(what, f"{cause}, since the result needs gradients", line=line)


def cut_history(level: Level, func: Any, tensor: Tensor) -> Any:
    """`.data` and `detach_()`, which the dispatcher does not show as what they are."""
    result = func(tensor)
    inner = without_transforms(result)
    if is_batched(inner, level) and level.has_history:
        with level.outside():
            inner.value, inner.held = inner.value.data, None
    return result


def backward(level: Level, func: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Leaves that the function made get their example's gradient. Others must get the sum of all."""
    for leaf in tensors_in(kwargs.get("inputs")) or _leaves(tensors_in(tensors)):
        if leaf.value.requires_grad if is_batched(leaf, level) else memory_of(leaf) not in level.made:
            level.run_alone(
                "backward()", "it adds each example's gradient to a tensor from outside the function"
            )
    return func(tensors, *args, **kwargs)


def _leaves(roots: list[Tensor]) -> Iterator[Tensor]:
    waiting: list[Any] = [
        torch.autograd.graph.get_gradient_edge(root).node for root in roots if root.requires_grad
    ]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            yield node.variable
        parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= parents
        waiting += parents
