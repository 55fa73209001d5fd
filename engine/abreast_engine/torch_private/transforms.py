"""What autograd and torch.func's transforms are doing on this thread."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C
# From torch 2.14 it is written in C++, and has no frame by which to notice it.
APPLY: CodeType | None = getattr(torch.autograd.Function.apply, "__code__", None)
_FORWARDS: dict[CodeType, str] = {}  # the name of each autograd.Function, by the code of its forward


def in_transform() -> bool:
    return _C._functorch.peek_interpreter_stack() is not None


def in_dual_level() -> bool:
    return bool(forward_ad._current_level >= 0)


def without_transforms(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func.grad` and `jvp`."""
    while _C._functorch.is_gradtrackingtensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def in_custom_function() -> bool:
    """Whether the forward of an `autograd.Function` is running. Only that and inference mode do this."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def running_function() -> tuple[str, list[Any]]:
    """The name of that function and the variables of its forward, or none if it is written in C++."""
    for _ in range(2):
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code not in _FORWARDS:
            frame = frame.f_back
        if frame is not None:
            return _FORWARDS[frame.f_code], list(frame.f_locals.values())
        _find_forwards(torch.autograd.Function)
    return "autograd.Function", []


def _find_forwards(function: Any) -> None:
    for subclass in function.__subclasses__():
        if hasattr(forward := inspect.unwrap(vars(subclass).get("forward", len)), "__code__"):
            _FORWARDS[forward.__code__] = subclass.__name__
        _find_forwards(subclass)


def apply_frames() -> list[FrameType]:
    """The calls of `autograd.Function.apply` that are running, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is APPLY:
            frames.append(frame)
        frame = frame.f_back
    return frames


def applied(frame: FrameType) -> tuple[Any, tuple[Any, ...]]:
    """The function and the positional arguments of such a call."""
    return frame.f_locals["cls"], tuple(frame.f_locals["args"])


def function_of(tensor: Tensor) -> Any:
    """The `autograd.Function` that returned `tensor`, if one did."""
    try:
        return getattr(tensor.grad_fn, "_forward_cls", None)
    except RuntimeError:  # a view that was made without gradients, and whose base has changed
        return None


def output_count(node: Any) -> int:
    return len(node._input_metadata)


def is_transformed(tensor: Tensor) -> bool:
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor))


@contextlib.contextmanager
def transforms_off() -> Iterator[list[Any]]:
    """Takes the transforms off this thread's stack for a while, and gives them, outermost first."""
    transforms: list[Any] = []
    while in_transform():
        transforms.insert(0, _C._functorch.pop_dynamic_layer_stack())
    try:
        yield transforms
    finally:
        for transform in transforms:
            _C._functorch.push_dynamic_layer_stack(transform)


@contextlib.contextmanager
def transforms_on(transforms: list[Any], keys: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    with keys:
        pushed = [] if in_transform() else transforms
        for transform in pushed:
            _C._functorch.push_dynamic_layer_stack(transform)
        try:
            yield
        finally:
            for _ in pushed:
                _C._functorch.pop_dynamic_layer_stack()


def saved_tensors_are_hooked() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def wraps_custom_op(function: str) -> bool:
    """Whether torch.library made this `autograd.Function`, whose forward does nothing but call the op."""
    return function.startswith("GeneratedBackwardFor_")
