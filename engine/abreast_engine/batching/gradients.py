"""Gradients, and the cases in which a batched run would get them wrong.

Autograd records twice. Its graph on the wrappers serves gradients taken inside the function. Its graph on the
values serves `backward()` on vmap's result. Python code in the first graph has no twin in the second.
"""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.level import Level
from abreast_engine.batching.op_facts import tensors_in
from abreast_engine.batching.tensor import BatchedTensor, is_batched
from abreast_engine.torch_private.transforms import running_function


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
        _Argument.apply(torch.empty(0, requires_grad=True), [wrapper])


def tracked_outside(level: Level, tensor: Tensor) -> bool:
    return (tensor.value if is_batched(tensor, level) else tensor).requires_grad


def check_custom_function(level: Level) -> None:
    running = running_function()
    if running and any(tracked_outside(level, tensor) for tensor in tensors_in(running[1])):
        cause = "its own backward must run for each example if gradients are taken through vmap"
        level.run_alone(f"{running[0].__name__}.apply", cause)
