"""What autograd and torch.func's transforms are doing on this thread."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C
_FUNCTION_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


def in_transform() -> bool:
    return _C._functorch.peek_interpreter_stack() is not None


def in_dual_level() -> bool:
    return bool(forward_ad._current_level >= 0)


def without_transforms(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func.grad` and `jvp`."""
    while _C._functorch.is_gradtrackingtensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def running_function() -> tuple[type, tuple[Any, ...]] | None:
    """The class and the arguments of the `autograd.Function` whose forward is running, if any."""
    # Only such a forward, and inference mode, turn forward gradients off.
    if _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _FUNCTION_APPLY:
        frame = frame.f_back
    return (frame.f_locals["cls"], frame.f_locals["args"]) if frame else None
