"""Calls that must be caught in Python, because by the time they reach the dispatcher it is too late."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from abreast_engine.batching import fast_paths, gradients, indexing, outer_transforms
from abreast_engine.batching.divergence import agreed
from abreast_engine.batching.level import Level
from abreast_engine.batching.op_facts import tensors_in
from abreast_engine.batching.shortcut import SHORTCUTS, shortcut
from abreast_engine.batching.tensor import BatchedTensor, is_batched
from abreast_engine.rules.indexing import one_hot
from abreast_engine.torch_private.dispatch import UNPACK_SEQUENCE, never_compiled
from abreast_engine.torch_private.transforms import without_transforms

# handler(level, func, *args, **kwargs)
Handler = Callable[..., Any]
_TENSOR: Any = Tensor


class PythonCalls(TorchFunctionMode):
    def __init__(self, level: Level) -> None:
        self.level = level

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():  # torch.cond traces its branches, and this method with them
            return func(*args, **(kwargs or {}))
        level = self.level
        if level.pending:
            level.settle((func, *args))
        if level.transforms:
            with outer_transforms.admitted(level, func, args, kwargs or {}) as (args, kwargs):
                return _HANDLERS.get(func, _as_it_is)(level, func, *args, **kwargs)
        if func in SHORTCUTS and (result := shortcut(level, func, args, kwargs)) is not None:
            return result
        handler = _HANDLERS.get(func)
        if handler is not None:
            return handler(level, func, *args, **(kwargs or {}))
        return func(*args, **kwargs) if kwargs else func(*args)


def _as_it_is(level: Level, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _batched(value: Any) -> bool:
    return isinstance(value, Tensor) and type(without_transforms(value)) is BatchedTensor


def _truth(level: Level, func: Any, x: Tensor) -> Any:
    if not _batched(x) or x.numel() != 1:
        return func(x)
    return func(agreed(x if x.dtype is torch.bool else x != 0, "bool()"))


def _whole_number(level: Level, func: Any, x: Tensor) -> Any:
    if not _batched(x) or x.numel() != 1:
        return func(x)
    return func(agreed(x.trunc() + 0.0 if x.is_floating_point() else x, "int()"))  # -0.0 + 0.0 is 0.0


def _contents(level: Level, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return func(agreed(x, f"{func.__name__}()") if _batched(x) else x, *args, **kwargs)


def _memory(level: Level, func: Any, *args: Any, **kwargs: Any) -> Any:
    if any(is_batched(without_transforms(tensor), level) for tensor in tensors_in(args)):
        level.run_alone(
            func.__name__.replace("__set__", "setting .data"), "it needs an example's own memory", forced=True
        )
    return func(*args, **kwargs)


def _reads_sizes(level: Level, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Torch reads split points and the sizes of packed sequences straight from memory."""

    def known(arg: Any) -> Any:
        return agreed(arg, f"{func.__name__}()") if _batched(arg) and arg.dtype is torch.int64 else arg

    return func(x, *map(known, args), **{name: known(value) for name, value in kwargs.items()})


def _full(level: Level, func: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.full(size, x)`, which would read `x` into Python."""
    fill: Any = kwargs.get("fill_value", args[-1] if args else None)
    if not _batched(fill) or fill.dim() or fill.requires_grad or {"out", "requires_grad"} & set(kwargs):
        return func(*args, **kwargs)
    zero = torch.zeros((), dtype=fill.dtype)
    like = (
        func(*args, **kwargs | {"fill_value": zero})
        if "fill_value" in kwargs
        else func(*args[:-1], zero, **kwargs)
    )
    if like.itemsize < fill.itemsize and like.dtype not in (torch.float32, torch.bfloat16):
        return func(*args, **kwargs)  # torch checks that each value fits
    return torch.where(torch.ones_like(like, dtype=torch.bool), fill.to(like.device, like.dtype), like)


def _one_hot(level: Level, func: Any, *args: Any, **kwargs: Any) -> Any:
    return one_hot(*args, **kwargs)


def _deep_copy(level: Level, func: Any, x: Tensor, memo: Any) -> Any:
    if not _batched(x) or not x.is_leaf:
        return func(x, memo)
    return x.detach().clone().requires_grad_(x.requires_grad)


def _from_list(level: Level, func: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([a, b])`, which would read each of the tensors into Python."""
    position = 1 if func is Tensor.new_tensor else 0
    data = args[position] if position < len(args) else None
    if not isinstance(data, list | tuple) or not any(_batched(tensor) for tensor in tensors_in(data)):
        return func(*args, **kwargs)
    elements: list[Any] = []

    def stand_in(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [stand_in(child) for child in item]
        elements.append(item)
        return torch.zeros(item.shape, dtype=item.dtype, device=item.device) if _batched(item) else item

    requires_grad = kwargs.pop("requires_grad", False)
    like = func(*args[:position], stand_in(data), *args[position + 1 :], **kwargs)  # finds dtype and shape
    with torch.no_grad():
        flat = [torch.as_tensor(item, dtype=like.dtype, device=like.device).reshape(-1) for item in elements]
        return torch.cat(flat).view(like.shape).clone().requires_grad_(bool(requires_grad))


_MEMORY = "numpy __array__ __dlpack__ __reduce_ex__ apply_ data_ptr map_ map2_ storage untyped_storage"

_HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), _truth),
    Tensor.__int__: _whole_number,
    **dict.fromkeys((Tensor.tolist, Tensor.__repr__, Tensor.__format__), _contents),
    **dict.fromkeys((getattr(Tensor, name) for name in _MEMORY.split()), _memory),
    _TENSOR.data.__set__: _memory,
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split, UNPACK_SEQUENCE), _reads_sizes),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _reads_sizes),
    **dict.fromkeys((torch.full, torch.full_like, Tensor.new_full), _full),
    torch.nn.functional.one_hot: _one_hot,
    _TENSOR.is_nested.__get__: fast_paths.is_nested,
    Tensor.__deepcopy__: _deep_copy,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor), _from_list),
    Tensor.__getitem__: indexing.get_item,
    Tensor.__setitem__: indexing.set_item,
    _TENSOR.data.__get__: gradients.cut_history,
    **dict.fromkeys((Tensor.detach_, torch.detach_), gradients.cut_history),
    Tensor.register_hook: gradients.register_hook,
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), gradients.backward),
}
