"""Examples of equal shapes, stacked, with their places in the caller's list."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast_engine.batching.parts import Part
from abreast_engine.programs import nests
from abreast_engine.programs.capture import device_of

Rows = NDArray[np.intp]
ARRAYS = (Tensor, np.ndarray)
_ARRAY_TRAITS = ("shape", "dtype")
_TENSOR_TRAITS = (*_ARRAY_TRAITS, "device", "layout")
_ARRAY_FORM, _TENSOR_FORM = operator.attrgetter(*_ARRAY_TRAITS), operator.attrgetter(*_TENSOR_TRAITS)
_DTYPE = operator.attrgetter("dtype")


@dataclass(eq=False, slots=True)
class Block:
    rows: Rows
    tensors: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Block":
        index = which if isinstance(which, slice) else torch.from_numpy(which)
        return Block(self.rows[which], [tensor[index] for tensor in self.tensors])

    def beside(self, inputs: "Block") -> "Block":
        """Results go to the device that the inputs came from."""
        device = device_of(inputs.tensors)
        return Block(self.rows, [tensor.to(device) for tensor in self.tensors])

    def example(self, index: int = 0) -> list[Tensor]:
        return [tensor[index] for tensor in self.tensors]


def unstacked(tensor: Tensor) -> Sequence[Tensor]:
    examples: Sequence[Tensor] = torch.ops.aten.unbind_copy.int(tensor)
    return examples


def block_of(part: Part, rows: Rows, first: int = 0) -> Block:
    """The leaves, from `first` on, that vmap gave for one part of the examples at `rows`."""
    rows = rows if part.rows is None else rows[part.rows]
    pairs = zip(part.leaves[first:], part.batched[first:], strict=True)
    return Block(rows, [(x if batched else x.expand(len(rows), *x.shape)).detach() for x, batched in pairs])


def form_of(leaves: Sequence[Any]) -> Hashable:
    """Equal for examples whose leaves can be stacked."""
    return tuple([_form(leaf) for leaf in leaves if isinstance(leaf, ARRAYS)])


def _form(leaf: Any) -> Any:
    return _TENSOR_FORM(leaf) if isinstance(leaf, Tensor) else _ARRAY_FORM(leaf)


def groups_by_form(columns: Sequence[Sequence[Any]], count: int) -> list[Sequence[int]]:
    """The rows that can be stacked together, given a column of one type for each leaf."""
    arrays = [column for column in columns if isinstance(column[0], ARRAYS)]
    traits = [
        list(map(operator.attrgetter(name), column))
        for column in arrays
        for name in (_TENSOR_TRAITS if isinstance(column[0], Tensor) else _ARRAY_TRAITS)
    ]
    if not (varying := [trait for trait in traits if trait.count(trait[0]) < count]):
        return [range(count)]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for row, form in enumerate(zip(*varying, strict=True)):
        groups[form].append(row)
    return list(groups.values())


def stack_if_alike(columns: Sequence[Sequence[Any]], count: int) -> Block | None:
    """For columns of tensors. Torch checks their shapes and devices far more quickly than Python can."""
    if all(isinstance(column[0], Tensor) and len(set(map(_DTYPE, column))) == 1 for column in columns):
        with contextlib.suppress(RuntimeError, nests.Opaque):
            return stack(range(count), columns)
    return None


def stack(rows: Sequence[int], columns: Sequence[Sequence[Any]]) -> Block:
    """Raises Opaque if the leaves are not all that plain tensors can hold."""
    places = np.arange(rows.start, rows.stop) if isinstance(rows, range) else np.array(rows)
    return Block(places, list(map(_stack_column, columns)))


def _stack_column(column: Sequence[Any]) -> Tensor:
    if isinstance(column[0], Tensor):
        nests.as_tensor(column[0])  # torch cannot stack every layout
        with torch.no_grad():
            return nests.as_tensor(torch.stack(tuple(column)))
    if isinstance(column[0], np.ndarray):
        return nests.as_tensor(np.array(column, column[0].dtype))
    try:
        return torch.from_numpy(np.array(column, type(column[0])))
    except OverflowError:
        raise nests.Opaque("an integer of more than 64 bits") from None


def merged(blocks: Sequence[Block]) -> list[Tensor]:
    """The tensors of blocks that cover rows 0 to n between them, in that order."""
    rows = np.concatenate([block.rows for block in blocks])
    joined = [torch.cat(column) for column in zip(*[block.tensors for block in blocks], strict=True)]
    if (rows[1:] > rows[:-1]).all():
        return [tensor.contiguous() for tensor in joined]
    return list(Block(rows, joined)[np.argsort(rows)].tensors)
