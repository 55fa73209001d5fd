"""Ops whose result has a shape that depends on data, or is a Python value.

Each is written for one example, and reads one count into Python. That splits the batch only where the counts
differ. The rest is batched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.table import ops
from abreast_engine.torch_private.ops import Op

aten = torch.ops.aten

BY_COUNTING: dict[Op, Callable[..., Any]] = {}


def _counts(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        BY_COUNTING.update(dict.fromkeys(ops(names), fn))
        return fn

    return register


def _true_positions(mask: Tensor) -> Tensor:
    flat = mask.reshape(mask.numel())
    return (~flat).argsort(stable=True)[: int(flat.sum())]


def _coordinates(mask: Tensor) -> list[Tensor]:
    positions, coordinates = _true_positions(mask), []
    for size in reversed(mask.shape):
        coordinates.append(positions % max(size, 1))
        positions = positions // max(size, 1)
    return coordinates[::-1]


@_counts("nonzero.default")
def nonzero(x: Tensor) -> Tensor:
    if x.dim() == 0:
        return x.new_empty((int(x != 0), 0), dtype=torch.int64)
    return torch.stack(_coordinates(x != 0), 1)


def _with_masks_as_indices(op: Op, x: Tensor, indices: list[Tensor | None], *rest: Any) -> Any:
    spelled_out: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            spelled_out.append(index)
        elif index.dim() and index.shape == x.shape[len(spelled_out) : len(spelled_out) + index.dim()]:
            spelled_out += _coordinates(index)
        else:
            return NotImplemented
    has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
    return op(x, spelled_out, *rest) if has_mask else NotImplemented


@_counts("index.Tensor")
def index(*args: Any) -> Any:
    return _with_masks_as_indices(aten.index.Tensor, *args)


@_counts("index_put.default")
def index_put(*args: Any) -> Any:
    return _with_masks_as_indices(aten.index_put.default, *args)


@_counts("unique_consecutive.default")
def unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    if dim is not None or x.numel() == 0 or x.dim() == 0:
        return NotImplemented
    values, runs, lengths = _runs(x.reshape(-1))
    return (
        values,
        runs.view(x.shape) if inverse else runs.new_empty(0),
        lengths if counts else runs.new_empty(0),
    )


@_counts("_unique2.default")
def unique(x: Tensor, in_order: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    if x.numel() == 0 or x.is_complex():
        return NotImplemented
    ordered, order = x.reshape(-1).sort(stable=True)
    values, runs, lengths = _runs(ordered)
    places = runs.scatter(0, order, runs).view(x.shape) if inverse else runs.new_empty(0)
    return values, places, lengths if counts else runs.new_empty(0)


def _runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal elements, the run that each element is in, and each run's length."""
    starts_run = torch.cat([x.new_ones(1, dtype=torch.bool), x[1:] != x[:-1]])
    starts = _true_positions(starts_run)
    return (
        x[starts],
        starts_run.cumsum(0) - 1,
        torch.cat([starts[1:], starts.new_full((1,), len(x))]) - starts,
    )


@_counts("bincount.default")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if minlength < 0 or (weights is not None and weights.shape != x.shape) or not _are_counts(x):
        return NotImplemented
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(int((x.max().long() + 1).clamp(min=minlength))).scatter_add(0, x.long(), weights)


def _are_counts(x: Tensor) -> bool:
    return x.dim() == 1 and x.numel() > 0 and x.dtype in (torch.int32, torch.int64) and bool((x >= 0).all())


@_counts("_nested_tensor_from_mask_left_aligned.default")
def is_left_aligned(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool or x.dim() != 3 or x.shape[:2] != mask.shape:
        return NotImplemented
    return bool((mask[:, :-1] >= mask[:, 1:]).all())
