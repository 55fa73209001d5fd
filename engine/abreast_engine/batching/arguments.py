"""Hands each run its examples of the batched arguments, and makes writes to them land once.

A run of the whole batch works on the caller's tensors. Any other works on a copy, and writes it back.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.gradients import mirror_requires_grad
from abreast_engine.batching.level import Level, Rows
from abreast_engine.batching.tensor import (
    BatchedTensor,
    memory_of,
    owner_of,
    take_rows,
    value_of,
    with_lazy_bits,
    wrap,
)
from abreast_engine.torch_private.transforms import in_transform, is_transformed


class Dense:
    """A tensor with its examples along one dim."""

    def __init__(self, tensor: Tensor, dim: int) -> None:
        self.tensor, self.dim = tensor, dim

    def example(self, row: int) -> Tensor:
        return self.tensor.select(self.dim, row)

    def take(self, rows: Rows) -> Tensor:
        return take_rows(self.tensor, self.dim, torch.from_numpy(rows))

    def put(self, rows: Rows, values: Tensor) -> None:
        # A leaf that needs gradients can only have been written without them.
        with (
            torch.no_grad() if self.tensor.is_leaf and self.tensor.requires_grad else contextlib.nullcontext()
        ):
            self.tensor.movedim(self.dim, 0)[torch.from_numpy(rows)] = values

    def copy(self) -> "Dense":
        return Dense(self.tensor.clone(), self.dim)


class Ragged(Dense):
    """A nested tensor. Only examples of one shape are ever taken together."""

    def __init__(self, tensor: Tensor, dim: int = 0) -> None:
        super().__init__(tensor, dim)
        self.examples = tensor.unbind()

    def example(self, row: int) -> Tensor:
        return self.examples[row]

    def take(self, rows: Rows) -> Tensor:
        return torch.stack([self.examples[row] for row in rows])

    def put(self, rows: Rows, values: Tensor) -> None:
        for row, value in zip(rows, values, strict=True):
            self.examples[row].copy_(value)

    def copy(self) -> "Ragged":
        return Ragged(self.tensor.clone())


class Arguments:
    """The leaves of a call's arguments."""

    def __init__(self, leaves: list[Any], dims: Sequence[int | None]) -> None:
        # If an enclosing vmap has set a transform aside, any torch call makes it hold the transform's tensor.
        self.leaves = leaves = [
            leaf[...] if dim is not None and is_transformed(leaf) and not in_transform() else leaf
            for leaf, dim in zip(leaves, dims, strict=True)
        ]
        self.batched = {
            i: (Ragged if leaves[i].is_nested else Dense)(leaves[i], dim)
            for i, dim in enumerate(dims)
            if dim is not None
        }
        self.shared = [leaf for i, leaf in enumerate(leaves) if dims[i] is None and isinstance(leaf, Tensor)]
        self.originals: dict[int, Dense] = {}  # copies of those that some run has written to
        self.wrappers: dict[int, BatchedTensor] = {}  # of the current run
        self.written: set[int] = set()  # by the current run

    def enter(self, level: Level) -> list[Any]:
        leaves, self.written = list(self.leaves), set()
        if level.rows is None and self.originals:
            with level.outside():
                self.restore(level.examples())
        for i, argument in self.batched.items():
            if level.rows is None:
                wrapper = wrap(argument.tensor, argument.dim, level, argument.tensor.storage_offset())
            else:
                with level.outside():
                    wrapper = wrap(self.originals.get(i, argument).take(level.rows), 0, level)
            wrapper.before_write = functools.partial(self._before_write, level, i)
            if level.has_history and wrapper.value.requires_grad:
                mirror_requires_grad(wrapper)
            leaves[i] = self.wrappers[i] = with_lazy_bits(wrapper)
        return leaves

    def leave(self, level: Level) -> None:
        for i in self.written if level.rows is not None else ():
            owner = owner_of(self.wrappers[i])
            with level.outside():
                self.batched[i].put(level.examples(), value_of(owner).movedim(owner.bdim, 0))

    def alone(self, row: int) -> list[Any]:
        return [self.batched[i].example(row) if i in self.batched else x for i, x in enumerate(self.leaves)]

    def restore(self, rows: Rows) -> None:
        """Undoes the writes of earlier runs to these examples."""
        for i, original in self.originals.items():
            self.batched[i].put(rows, original.take(rows))

    def _before_write(self, level: Level, written: int) -> None:
        if written in self.written and level.rows is None:
            return
        memory = memory_of(self.leaves[written])
        sharing = [i for i, x in enumerate(self.leaves) if isinstance(x, Tensor) and memory_of(x) == memory]
        if len(sharing) > 1 and level.rows is not None:
            level.run_alone("an in-place op", "it writes to an argument that shares memory with another")
        self.written.add(written)
        for i in sharing:
            if i in self.batched and i not in self.originals and not level.call.traced:
                with level.outside(), torch.set_grad_enabled(level.grad_was_on):
                    self.originals[i] = self.batched[i].copy()
