"""Skips the dispatcher for the commonest elementwise calls, where it would cost more than the op."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.level import Level
from abreast_engine.batching.tensor import BatchedTensor, wrap_fresh
from abreast_engine.errors import EngineError
from abreast_engine.torch_private.dispatch import pop_mode, push_mode, top_mode
from abreast_engine.torch_private.transforms import in_dual_level, in_transform

_NAMES = """
    abs add atan2 cos div eq erf exp expm1 ge gt le log log1p logical_and logical_not logical_or lt maximum
    minimum mul ne neg pow reciprocal relu rsqrt sigmoid sign sin sqrt square sub tan tanh
"""
_OPERATORS = "and or xor invert eq ne pow rpow rsub rtruediv"

ELEMENTWISE = frozenset(
    [getattr(owner, name) for name in _NAMES.split() for owner in (torch, Tensor)]
    + [getattr(Tensor, f"__{name}__") for name in _OPERATORS.split()]
)


def shortcut(level: Level, func: Any, args: tuple[Any, ...]) -> BatchedTensor | None:
    """The result, if the operands line up as they are and only the values need a history; else None."""
    values, rank = [], -1
    for arg in args:
        kind = type(arg)
        if kind is BatchedTensor:
            if arg.level is not level or arg.rows is not level.rows or arg.requires_grad:
                return None
            value = arg.value
            if arg.bdim or (rank != -1 and rank != value.dim()):
                return None
            values.append(value)
            rank = value.dim()
        elif kind is float or kind is int:
            values.append(arg)
        else:
            return None
    if rank == -1 or level.has_history or top_mode() is not level.mode or in_transform() or in_dual_level():
        return None
    pop_mode()
    try:
        return wrap_fresh(func(*values), 0, level)
    except EngineError:
        raise
    except Exception:
        return None  # the long way finds each example's own error
    finally:
        push_mode(level.mode)
