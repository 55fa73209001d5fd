"""Examples of equal shapes, stacked, with their places in the caller's list."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast_engine.programs import nests

Rows = NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class Block:
    rows: Rows
    tensors: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Block":
        index = which if isinstance(which, slice) else torch.from_numpy(which)
        return Block(self.rows[which], [tensor[index] for tensor in self.tensors])

    def example(self, index: int = 0) -> list[Tensor]:
        return [tensor[index] for tensor in self.tensors]

    def unstacked(self) -> Iterator[Sequence[Tensor]]:
        """Each example's tensors, in memory of their own."""
        if not self.tensors:
            return iter([()] * len(self))
        return zip(*[torch.unbind_copy(tensor) for tensor in self.tensors], strict=True)


def form_of(leaves: Sequence[Any]) -> Hashable:
    """Equal for examples whose leaves can be stacked."""
    return tuple([
        (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor | np.ndarray) else None for leaf in leaves
    ])  # fmt: skip


def stack(rows: Sequence[int], examples: Sequence[Sequence[Any]]) -> Block:
    """Raises Opaque if the leaves are not all that plain tensors can hold."""
    return Block(np.array(rows), [_stack_column(column) for column in zip(*examples, strict=True)])


def _stack_column(column: Sequence[Any]) -> Tensor:
    if isinstance(column[0], Tensor):
        with torch.no_grad():
            return nests.as_tensor(torch.stack(column))
    if isinstance(column[0], np.ndarray):
        return nests.as_tensor(np.stack(column))
    dtype = nests.NUMBER_DTYPES[type(column[0])]
    try:
        return torch.from_numpy(np.array(column, np.float64 if dtype.is_floating_point else np.int64))
    except OverflowError:
        raise nests.Opaque("an integer of more than 64 bits") from None


def merged(blocks: Sequence[Block]) -> list[Tensor]:
    """The tensors of blocks that cover rows 0 to n between them, in that order."""
    order = torch.from_numpy(np.argsort(np.concatenate([block.rows for block in blocks])))
    return [torch.cat(column)[order] for column in zip(*[block.tensors for block in blocks], strict=True)]
