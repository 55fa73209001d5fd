"""Between the caller's arguments and results, and blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.planning.blocks import Block, merged
from abreast_engine.planning.eager import Results
from abreast_engine.programs import nests

_ARRAYS = (Tensor, np.ndarray)


class Stacked:
    """Arguments that hold examples along dim 0."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._leaves: list[Any] = []
        try:
            self.outline = nests.flatten(arguments, self._leaves)
            tensors = list(map(nests.as_tensor, self._leaves))
        except nests.Opaque as error:
            raise TypeError(f"a stacked call cannot take {error}; use .map(examples)") from None
        counts = {leaf.shape[:1] for leaf in self._leaves if isinstance(leaf, _ARRAYS)}
        if len(counts) != 1 or () in counts:
            shapes = [tuple(leaf.shape) for leaf in self._leaves if isinstance(leaf, _ARRAYS)]
            raise ValueError(
                f"a stacked call needs tensors with the same number of examples along dim 0, not {shapes}"
            )
        ((self.size,),) = counts
        self.tensors = [x if x.ndim else x.expand(self.size) for x in tensors]

    def leaves(self, row: int) -> list[Any]:
        return [leaf[row, ...] if isinstance(leaf, _ARRAYS) else leaf for leaf in self._leaves]

    def arguments(self, row: int) -> Any:
        return nests.rebuild(self.outline, iter(self.leaves(row)))

    def with_one_example(self) -> Any:
        """Of ones, to find the shapes of an empty batch's results."""
        leaves = [
            nests.from_tensor(x.new_ones(1, *x.shape[1:]), type(leaf)) if isinstance(leaf, _ARRAYS) else leaf
            for leaf, x in zip(self._leaves, self.tensors, strict=True)
        ]
        return nests.rebuild(self.outline, iter(leaves))


def emptied(result: Any) -> Any:
    leaves: list[Any] = []
    outline = nests.flatten(result, leaves)
    return nests.rebuild(outline, (leaf[:0] for leaf in leaves))


def listed(results: Sequence[Results], outcomes: dict[int, Any], count: int) -> list[Any]:
    listed = [outcomes.get(row) for row in range(count)]
    for each in results:
        columns = map(_unstacked, each.block.tensors, nests.leaf_kinds(each.outline))
        if len(each.outline) == 1:
            built = next(columns)
        else:
            examples = zip(*columns, strict=True) if each.block.tensors else [()] * len(each.block)
            built = [nests.rebuild(each.outline, iter(leaves)) for leaves in examples]
        for row, result in zip(each.block.rows.tolist(), built, strict=True):
            listed[row] = result
    return listed


def _unstacked(stacked: Tensor, kind: type) -> Sequence[Any]:
    if kind is Tensor:
        return torch.unbind_copy(stacked)
    if kind is np.ndarray:
        return [np.array(example) for example in stacked.numpy(force=True)]
    return list(map(kind, stacked.tolist()))


def stacked(results: list[Results], outcomes: dict[int, Any]) -> Any:
    """Python numbers among the results are stacked into tensors."""
    try:
        for row, result in outcomes.items():
            leaves: list[Any] = []
            outline = nests.flatten(result, leaves)
            results.append(
                Results(outline, Block(np.array([row]), [nests.as_tensor(x)[None] for x in leaves]))
            )
    except nests.Opaque as error:
        raise TypeError(
            f"the function returns {error}, which cannot be stacked; use .map(examples)"
        ) from None
    if len({(each.outline, *[(x.shape[1:], x.dtype) for x in each.block.tensors]) for each in results}) > 1:
        raise ValueError("the examples' results differ in structure, shape or dtype; use .map(examples)")
    outline = results[0].outline
    pairs = zip(merged([each.block for each in results]), nests.leaf_kinds(outline), strict=True)
    return nests.rebuild(outline, (x.numpy(force=True) if kind is np.ndarray else x for x, kind in pairs))
