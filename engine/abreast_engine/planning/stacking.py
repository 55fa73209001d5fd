"""Between the caller's arguments and results, and blocks."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from abreast_engine.planning.blocks import ARRAYS, Block, form_of, is_uniform, merged, stack, unstacked
from abreast_engine.planning.eager import Results
from abreast_engine.programs import nests
from abreast_engine.programs.standins import StandIns

_Alike = tuple[nests.Outline, Sequence[int], Sequence[Sequence[Any]]]  # rows, and a column for each leaf
_NOT_A_NEST = (nests.Opaque, RuntimeError)  # a nested tensor has no shape, and a cycle no end


def gathered(examples: Iterable[Any]) -> "Listed | Stacked":
    """The rows of a tensor or of an array are stacked already. Those of a 1-d array are NumPy scalars."""
    stacked = type(examples) in ARRAYS and getattr(examples, "ndim", 0) > (type(examples) is np.ndarray)
    with contextlib.suppress(TypeError, RuntimeError):
        if stacked and (batch := Stacked((examples,))).size:
            return batch
    return Listed(examples)


class Listed:
    """Examples one by one, gathered into blocks."""

    def __init__(self, examples: Iterable[Any]) -> None:
        self._calls = [nests.arguments_of(example) for example in examples]
        self.size, self.arguments = len(self._calls), self._calls.__getitem__
        self.blocks: dict[nests.Outline, list[Block]] = defaultdict(list)
        self.unstackable: list[int] = []
        for outline, rows, columns in self._all_alike() or self._sorted_by_form():
            try:
                self.blocks[outline].append(stack(rows, columns))
            except nests.Opaque:
                self.unstackable += rows

    def leaves(self, row: int) -> list[Any]:
        leaves: list[Any] = []
        with contextlib.suppress(*_NOT_A_NEST):
            nests.flatten(self._calls[row], leaves)
        return leaves

    def _all_alike(self) -> list[_Alike] | None:
        """The usual case, found a column at a time with no Python per example."""
        with contextlib.suppress(*_NOT_A_NEST):
            columns = nests.columns_of(self._calls)
            if columns is not None and all(map(is_uniform, columns)):
                return [(nests.flatten(self._calls[0], []), range(self.size), columns)]
        return None

    def _sorted_by_form(self) -> list[_Alike]:
        members: dict[tuple[nests.Outline, Hashable], dict[int, list[Any]]] = defaultdict(dict)
        for row, arguments in enumerate(self._calls):
            leaves: list[Any] = []
            try:
                members[nests.flatten(arguments, leaves), form_of(leaves)][row] = leaves
            except _NOT_A_NEST:
                self.unstackable.append(row)
        return [(key[0], list(rows), list(zip(*rows.values(), strict=True))) for key, rows in members.items()]


class Stacked:
    """Arguments that hold examples along dim 0."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._leaves: list[Any] = []
        try:
            self.outline = nests.flatten(arguments, self._leaves)
            tensors = [nests.as_tensor(leaf).detach() for leaf in self._leaves]
        except nests.Opaque as error:
            raise TypeError(f"a stacked call cannot take {error}; use .map(examples)") from None
        counts = {leaf.shape[:1] for leaf in self._leaves if isinstance(leaf, ARRAYS)}
        if len(counts) != 1 or () in counts:
            shapes = [tuple(leaf.shape) for leaf in self._leaves if isinstance(leaf, ARRAYS)]
            raise ValueError(
                f"a stacked call needs tensors with the same number of examples along dim 0, not {shapes}"
            )
        self.size: int = counts.pop()[0]
        self.tensors = [x if x.ndim else x.expand(self.size) for x in tensors]
        self.blocks = {self.outline: [Block(np.arange(self.size), self.tensors)]}
        self.unstackable: list[int] = []

    def leaves(self, row: int) -> list[Any]:
        return [leaf[row, ...] if isinstance(leaf, ARRAYS) else leaf for leaf in self._leaves]

    def arguments(self, row: int) -> Any:
        return nests.rebuild(self.outline, iter(self.leaves(row)))

    def with_one_example(self) -> Any:
        """Of ones, to find the shapes of an empty batch's results."""
        leaves = [
            nests.from_tensor(x.new_ones(1, *x.shape[1:]), type(leaf)) if isinstance(leaf, ARRAYS) else leaf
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
        built = nests.rebuild_each(each.outline, columns, len(each.block))
        for row, result in zip(each.block.rows.tolist(), built, strict=True):
            listed[row] = result
    return listed


def _unstacked(stacked: Tensor, kind: type) -> Sequence[Any]:
    if kind is Tensor:
        return unstacked(stacked)
    if kind is np.ndarray:
        return [np.array(example) for example in stacked.numpy(force=True)]
    return list(map(kind, stacked.tolist()))


def stacked(results: list[Results], outcomes: dict[int, Any]) -> Any:
    """Python numbers among the results are stacked into tensors."""
    try:
        for row, result in outcomes.items():
            leaves: list[Any] = []
            outline = nests.flatten(result, leaves, StandIns.claim)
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
