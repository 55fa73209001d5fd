"""Gives Python a per-example value, by first splitting off the examples that have another."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast_engine.batching.level import Rows
from abreast_engine.batching.tensor import BatchedTensor, check_live, value_of
from abreast_engine.torch_private.dispatch import interception_off
from abreast_engine.torch_private.transforms import without_transforms


def agreed(tensor: Tensor, what: object) -> Tensor:
    """The value of `tensor`, as a plain tensor, for every example that is still in the run afterwards."""
    with interception_off():
        return _agreed(without_transforms(tensor), what)


def _agreed(tensor: Tensor, what: object) -> Tensor:
    if type(tensor) is not BatchedTensor:
        return tensor
    level = tensor.level
    check_live(level, what)
    if level.call.traced:
        level.refuse(what, "it needs an example's value, and fake tensors have none", "Use torch.where")
    if level.size == 0:
        return torch.full(tensor.shape, level.guess(), dtype=tensor.dtype)
    stacked = _agreed(without_transforms(value_of(tensor)), what)
    stacked = stacked.movedim(tensor.bdim, 0) if tensor.bdim else stacked
    if stacked.dtype is torch.bool and int(stacked.count_nonzero()) in (0, stacked.numel()):
        return stacked[0]  # a loop asks this in every round
    groups = equal_rows(_bytes_of(stacked))
    return stacked[0 if groups is None else int(level.split(groups, what)[0])]


def _bytes_of(stacked: Tensor) -> NDArray[np.uint8]:
    """Bytes, because NaN must equal NaN, and 0.0 must differ from -0.0."""
    dense = torch.empty(stacked.shape, dtype=stacked.dtype, device="cpu").copy_(stacked.detach())
    return dense.view(-1).view(torch.uint8).numpy().reshape(len(stacked), -1)


def equal_rows(rows: NDArray[np.uint8]) -> list[Rows] | None:
    """The positions of each distinct row, or None if all are equal."""
    like_first = (rows == rows[0]).all(axis=1)
    if like_first.all():
        return None
    others = np.flatnonzero(~like_first)
    if (rows[others] == rows[others[0]]).all():
        return [np.flatnonzero(like_first), others]
    _, labels, counts = np.unique(
        rows.view(f"V{rows.shape[1]}")[:, 0], return_inverse=True, return_counts=True
    )
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])
