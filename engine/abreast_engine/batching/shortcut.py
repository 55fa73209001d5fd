"""Skips the dispatcher for the commonest calls, where on small tensors it would cost more than the op.

That is safe when the wrappers need no history: autograd still records the values.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from abreast_engine.batching.level import Level
from abreast_engine.batching.tensor import BatchedTensor, wrap_fresh
from abreast_engine.errors import EngineError
from abreast_engine.rules.dims import pad_rank
from abreast_engine.torch_private.dispatch import pop_mode, push_mode, top_mode
from abreast_engine.torch_private.transforms import in_custom_function, in_dual_level, in_transform

_ELEMENTWISE = """
    abs add atan2 cos div eq erf exp expm1 ge gt le log log1p logical_and logical_not logical_or lt maximum
    minimum mul ne neg pow reciprocal relu rsqrt sigmoid sign sin sqrt square sub tan tanh
"""
_OPERATORS = "and or xor invert eq ne pow rpow rsub rtruediv"
_NOT_IN_PLACE = {"inplace": False}


def _broadcasts(rank: int, batched: list[Tensor], shared: list[Tensor], first_is_batched: bool) -> bool:
    """A batch of 0-d examples is not 0-d, and so is promoted differently."""
    for tensor in shared:
        if tensor.dim() >= rank or (
            rank == 1 and (tensor.dtype != batched[0].dtype or not batched[0].is_cpu)
        ):
            return False
    return True


def _promote_alike(a: Tensor, b: Tensor) -> bool:
    """Whether it makes no difference that one of them is 0-d for each example."""
    return a.dtype is b.dtype and a.itemsize > 2 and a.is_cpu is b.is_cpu


def _multiplies_rows(rank: int, batched: list[Tensor], shared: list[Tensor], first_is_batched: bool) -> bool:
    """[B, ..., n] times a shared matrix, plus any shared vector."""
    ranks = [tensor.dim() for tensor in shared]
    return first_is_batched and len(batched) == 1 and rank > 1 and ranks in ([2], [2, 1])


# For each function: whether calling it on the values gives each example its result.
SHORTCUTS: dict[Any, Callable[[int, list[Tensor], list[Tensor], bool], bool]] = {
    **{getattr(owner, name): _broadcasts for name in _ELEMENTWISE.split() for owner in (torch, Tensor)},
    **{getattr(Tensor, f"__{name}__"): _broadcasts for name in _OPERATORS.split()},
    **dict.fromkeys((F.relu, F.gelu, F.silu), _broadcasts),
    **dict.fromkeys((F.linear, torch.matmul, Tensor.matmul), _multiplies_rows),
}


def shortcut(level: Level, func: Any, args: tuple[Any, ...], kwargs: Any) -> BatchedTensor | None:
    """The result, or None if the call must go the long way."""
    if level.has_history or (kwargs and kwargs != _NOT_IN_PLACE):
        return None
    batched: list[Tensor] = []
    values, shared = [], []
    for arg in args:
        kind = type(arg)
        if kind is BatchedTensor:
            if arg.level is not level or arg.rows is not level.rows or arg.bdim or arg.requires_grad:
                return None
            batched.append(arg := arg.value)
        elif kind is Tensor or kind is Parameter:
            if arg.requires_grad and torch.is_grad_enabled():
                return None
            shared.append(arg)
        elif kind is not float and kind is not int and arg is not None:
            return None
        values.append(arg)
    if not batched:
        return None
    rank, other = batched[0].dim(), batched[-1].dim()
    if len(batched) > 2 or (rank != other and (len(args) > 2 or not _promote_alike(*batched))):
        return None
    if not SHORTCUTS[func](max(rank, other), batched, shared, type(args[0]) is BatchedTensor):
        return None
    if top_mode() is not level.mode or in_transform() or in_dual_level() or in_custom_function():
        return None
    pop_mode()
    try:
        if rank != other:
            values = [pad_rank(x, max(rank, other) - 1) for x in batched]
        return wrap_fresh(func(*values), 0, level)
    except EngineError:
        raise
    except Exception:
        return None  # the long way finds each example's own error
    finally:
        push_mode(level.mode)
