"""Where ops take indices, so that those can be checked before a kernel asserts on them.

A failed assertion in a CUDA kernel poisons the process for every other example.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from abreast_engine.programs.sizes import Formula
from abreast_engine.torch_private.dispatch import DispatchMode, pop_mode, push_mode
from abreast_engine.torch_private.ops import Op

aten = torch.ops.aten

ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg)
# By name: whether negative indices count from the end. Each takes (self, dim, index, ...).
ALONG_A_DIM = {"index_fill": True} | dict.fromkeys(
    (
        "gather",
        "scatter",
        "scatter_add",
        "scatter_reduce",
        "index_select",
        "index_add",
        "index_copy",
        "index_reduce",
    ),
    False,
)


def with_indices(op: Op, args: Any, change: Callable[[Any, Any, bool], Any]) -> Any | None:
    """The arguments, with `change(index, size, may be negative)` for each index. None if there is none."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if name in ("take", "put"):
        return (args[0], change(args[1], _elements(args[0].shape), True), *args[2:])
    if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        return (args[0], change(args[1], args[0].shape[0], False), *args[2:])
    if name in ALONG_A_DIM:
        size = args[0].shape[args[1]] if args[0].ndim else 1
        return (*args[:2], change(args[2], size, ALONG_A_DIM[name]), *args[3:])
    if name in ("index", "index_put"):
        dim, indices = 0, []
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            indices.append(index if index is None or is_mask else change(index, args[0].shape[dim], True))
            dim += index.ndim if is_mask else 1
        return (args[0], indices, *args[2:])
    return None


def _elements(shape: Any) -> Any:
    return math.prod(shape) if all(isinstance(size, int) for size in shape) else Formula("mul", tuple(shape))


class CheckedIndices(DispatchMode):
    """For code that runs op by op: raises as the CPU would, at the cost of a wait for each check."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and args[0].device.type == self.device_type:
            if op in ASSERTIONS:
                return op(args[0].cpu(), *args[1:])
            if op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
                _check(args[1][args[1] != args[4]], args[0].shape[args[0].ndim > 1], False)
            with_indices(op, args, _check)
        return op(*args, **(kwargs or {}))


def _check(index: Tensor, size: int, wraps: bool) -> None:
    outside = index[(index < (-size if wraps else 0)) | (index >= size)]
    if outside.numel():
        raise IndexError(f"index {int(outside[0])} is out of range for a dimension of size {size}")


@contextlib.contextmanager
def sparing_the_gpu() -> Iterator[None]:
    if not torch.cuda.is_initialized():
        yield
        return
    push_mode(CheckedIndices("cuda"))
    try:
        yield
    finally:
        pop_mode()
