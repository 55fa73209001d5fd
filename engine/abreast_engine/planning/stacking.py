"""Between the caller's arguments and results, and blocks."""

import contextlib
import gc
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from abreast_engine.planning.blocks import (
    ARRAYS,
    Block,
    form_of,
    groups_by_form,
    merged,
    stack,
    stack_if_alike,
    unstacked,
)
from abreast_engine.planning.eager import Results
from abreast_engine.programs import nests
from abreast_engine.programs.standins import StandIns

_Columns = Sequence[Sequence[Any]]  # for each leaf, that leaf of every example
_NOT_A_NEST = (nests.Opaque, RuntimeError)  # a nested tensor has no shape, and a cycle no end
_pausing = threading.RLock()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """For making thousands of tensors: they hold no cycles, and the search for some triples their cost."""
    with _pausing:
        if running := gc.isenabled():  # else whoever stopped it starts it again
            gc.disable()
        try:
            yield
        finally:
            if running:
                gc.enable()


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
        self._examples = list(examples)
        self.size = len(self._examples)
        self.blocks: dict[nests.Outline, list[Block]] = defaultdict(list)
        self.unstackable: list[int] = []
        with _collector_paused():
            if found := self._columns():
                self._gather_columns(*found)
            else:
                self._gather_one_by_one()

    def arguments(self, row: int) -> Any:
        return nests.arguments_of(self._examples[row])

    def leaves(self, row: int) -> list[Any]:
        leaves: list[Any] = []
        with contextlib.suppress(*_NOT_A_NEST):
            nests.flatten(self.arguments(row), leaves)
        return leaves

    def _columns(self) -> tuple[nests.Outline, _Columns] | None:
        """The usual case, of one outline, takes little or no Python for each example."""
        with contextlib.suppress(*_NOT_A_NEST):
            if (columns := nests.columns_of(self._examples)) is not None:
                return nests.flatten(self.arguments(0), []), columns
        return None

    def _gather_columns(self, outline: nests.Outline, columns: _Columns) -> None:
        if (block := stack_if_alike(columns, self.size)) is not None:
            return self.blocks[outline].append(block)
        try:
            groups = groups_by_form(columns, self.size)
        except _NOT_A_NEST:
            return self._gather_one_by_one()
        for rows in groups:
            own = columns if len(groups) == 1 else [[column[row] for row in rows] for column in columns]
            self._add(outline, rows, own)
        return None

    def _gather_one_by_one(self) -> None:
        members: dict[tuple[nests.Outline, Hashable], dict[int, list[Any]]] = defaultdict(dict)
        for row, arguments in enumerate(map(nests.arguments_of, self._examples)):
            leaves: list[Any] = []
            try:
                members[nests.flatten(arguments, leaves), form_of(leaves)][row] = leaves
            except _NOT_A_NEST:
                self.unstackable.append(row)
        for (outline, _), rows in members.items():
            self._add(outline, list(rows), list(zip(*rows.values(), strict=True)))

    def _add(self, outline: nests.Outline, rows: Sequence[int], columns: _Columns) -> None:
        try:
            self.blocks[outline].append(stack(rows, columns))
        except nests.Opaque:
            self.unstackable += rows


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


@_collector_paused()
def listed(results: Sequence[Results], outcomes: dict[int, Any], count: int) -> list[Any]:
    listed: list[Any] = [None] * count
    for row, outcome in outcomes.items():
        listed[row] = outcome
    for each in results:
        columns = map(_unstacked, each.block.tensors, nests.leaf_kinds(each.outline))
        built = nests.rebuild_each(each.outline, columns, len(each.block))
        rows = each.block.rows
        if len(rows) > 1 and (np.diff(rows) == 1).all():
            listed[rows[0] : rows[-1] + 1] = built
        else:
            for row, result in zip(rows.tolist(), built, strict=True):
                listed[row] = result
    return listed


def _unstacked(stacked: Tensor, kind: type) -> Sequence[Any]:
    if kind is Tensor:
        return unstacked(stacked)
    if kind is np.ndarray:
        return list(map(np.array, stacked.numpy(force=True)))
    return list(map(kind, stacked.tolist()))


def stacked(results: list[Results], outcomes: dict[int, Any], numbers: bool = True) -> Any:
    """Python numbers among the results are stacked into tensors, or without `numbers` are refused."""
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
    if not numbers and not set(nests.leaf_kinds(outline)).issubset(ARRAYS):
        raise TypeError("the function returns a Python number; use .map(examples)")
    pairs = zip(merged([each.block for each in results]), nests.leaf_kinds(outline), strict=True)
    return nests.rebuild(outline, (x.numpy(force=True) if kind is np.ndarray else x for x, kind in pairs))
