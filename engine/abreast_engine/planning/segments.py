"""Where each example lies along a packed dim."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast_engine.programs.sizes import Size

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Segments:
    groups: Sequence[tuple[int, int]]  # for each, its number of examples and their length
    device: torch.device

    @functools.cached_property
    def lengths(self) -> Integers:
        counts, lengths = zip(*self.groups, strict=True)
        return np.repeat(lengths, counts)

    @functools.cached_property
    def starts(self) -> Integers:
        return np.cumsum(self.lengths) - self.lengths

    @functools.cached_property
    def total(self) -> int:
        return sum(count * length for count, length in self.groups)

    @functools.cached_property
    def offsets(self) -> Tensor:
        return self.tensor(np.append(self.starts, self.total).astype(np.int32))

    @functools.cached_property
    def owners(self) -> Tensor:
        """For each position, its example."""
        return self.tensor(np.repeat(np.arange(len(self.lengths)), self.lengths))

    def counting_from(self, firsts: Integers, step: int = 1) -> Tensor:
        """For each position, its example's item of `firsts`, plus `step` for each position before it."""
        bases = np.repeat(firsts - step * self.starts, self.lengths)
        return self.tensor(bases + step * np.arange(self.total))

    def by_group(self, whole: Tensor, dim: int) -> list[Tensor]:
        """[..., T, ...] -> [B, ..., L, ...] for each group, in a single view: there may be hundreds."""
        shape, strides, offset, views = whole.shape, whole.stride(), whole.storage_offset(), []
        before, after = shape[:dim], shape[dim + 1 :]
        for count, length in self.groups:
            span = length * strides[dim]
            views.append(whole.as_strided((count, *before, length, *after), (span, *strides), offset))
            offset += count * span
        return views

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class Layout(dict[Size, Segments]):
    """The segments of each ragged size in a batch."""

    def __init__(
        self, counts: Sequence[int], lengths: Sequence[Mapping[Size, int]], device: torch.device
    ) -> None:
        self.counts, self._lengths, self.device = counts, lengths, device

    def __missing__(self, size: Size) -> Segments:
        groups = [(count, lengths[size]) for count, lengths in zip(self.counts, self._lengths, strict=True)]
        return self.setdefault(size, Segments(groups, self.device))
