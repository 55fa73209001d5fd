"""The values of one batch as they pass between stages, packed and unpacked as each stage needs them."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from abreast_engine.planning.segments import Layout
from abreast_engine.programs.graph import Value


class Values:
    """A value is held whole, or as one tensor per group, or both.

    Whole, a ragged value has its examples end to end along its ragged dim, and any other has them along a new
    first dim. By group, the examples are along a new first dim, unless the group shares the value.
    """

    def __init__(self, layout: Layout, dims: dict[Value, int], shared: Collection[Value]) -> None:
        self.layout, self._dims, self._shared = layout, dims, shared
        self.wholes: dict[Value, Tensor] = {}
        self.parts: dict[Value, Sequence[Tensor]] = {}

    def whole(self, value: Value) -> Tensor:
        if value not in self.wholes:
            dim, counts = self._dims.get(value), self.layout.counts
            if dim is None:
                parts = list(self.stacked(value))
            elif value in self._shared and len(counts) > 1:
                parts = [x for x, count in zip(self.parts[value], counts, strict=True) for _ in range(count)]
            else:
                parts = [_end_to_end(part, dim) for part in self.stacked(value)]
            self.wholes[value] = torch.cat(parts, dim or 0) if len(parts) > 1 else parts[0]
        return self.wholes[value]

    def by_group(self, value: Value) -> Sequence[Tensor]:
        if value not in self.parts:
            whole, dim = self.wholes[value], self._dims.get(value)
            if dim is None:
                self.parts[value] = whole.split_with_sizes(self.layout.counts)
            else:
                self.parts[value] = self.layout[value.shape[dim]].by_group(whole, dim)
        return self.parts[value]

    def stacked(self, value: Value) -> Sequence[Tensor]:
        if value.constant is None and value not in self._shared:
            return self.by_group(value)
        counts = self.layout.counts
        parts = self.parts[value] if value.constant is None else [value.constant] * len(counts)
        return [part.expand(count, *part.shape) for part, count in zip(parts, counts, strict=True)]

    def forget(self, value: Value) -> None:
        self.parts.pop(value, None)
        self.wholes.pop(value, None)


def _end_to_end(part: Tensor, dim: int) -> Tensor:
    """[B, ..., L, ...] -> [..., B * L, ...]"""
    if part.shape[0] == 1:
        return part[0]
    return (part.movedim(0, dim) if dim else part).flatten(dim, dim + 1)
