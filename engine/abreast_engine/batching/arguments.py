"""Hands each run its examples of the batched arguments, and makes writes to them land once."""

import torch
from torch import Tensor

from abreast_engine.batching.gradients import mirror_requires_grad
from abreast_engine.batching.level import Level, Rows
from abreast_engine.batching.tensor import BatchedTensor, memory_of, take_rows, value_of, wrap_view, wrap


class Argument:
    """A run of the whole batch works on the caller's tensor. Any other works on a copy, and writes it back."""

    def __init__(self, tensor: Tensor, dim: int) -> None:
        self.tensor, self.dim = tensor, dim
        self.original = tensor  # a copy, once some run has written to `tensor`
        self.overlaps = False  # shares memory with another argument
        self.written = False  # by the current run

    def enter(self, level: Level) -> BatchedTensor:
        self.written = False
        if level.rows is None:
            self.restore()
            value, dim = self.tensor, self.dim
        else:
            value, dim = self._rows(level.rows), 0
        # The function may reshape its argument in place, so it gets a view and this object keeps the owner.
        self.owner = wrap(value, dim, level)
        self.owner.before_write = lambda: self._before_write(level)
        view = wrap_view(value, dim, self.owner)
        if value.requires_grad:
            mirror_requires_grad(view)
        return view

    def _rows(self, rows: Rows) -> Tensor:
        return take_rows(self.original, self.dim, torch.from_numpy(rows))

    def _before_write(self, level: Level) -> None:
        if self.overlaps and level.rows is not None:
            level.run_alone("an in-place op", "it writes to an argument that shares memory with another")
        self.written = True
        if self.original is self.tensor and not level.call.traced:
            self.original = self.tensor.clone()

    def leave(self, level: Level) -> None:
        if self.written and level.rows is not None:
            self._put(level.rows, value_of(self.owner).movedim(self.owner.bdim, 0))

    def restore(self, rows: Rows | None = None) -> None:
        """Undoes the writes of an earlier run to these examples."""
        if self.original is self.tensor:
            return
        if rows is None:
            self.tensor.copy_(self.original)
        else:
            self._put(rows, self._rows(rows))

    def _put(self, rows: Rows, values: Tensor) -> None:
        self.tensor.movedim(self.dim, 0)[torch.from_numpy(rows).to(self.tensor.device)] = values


def mark_overlaps(arguments: list[Argument], shared: list[Tensor]) -> None:
    memories = [memory_of(tensor) for tensor in (*(argument.tensor for argument in arguments), *shared)]
    for argument, memory in zip(arguments, memories, strict=False):
        argument.overlaps = memories.count(memory) > 1
