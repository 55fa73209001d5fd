"""Runs a function over a batch, in as few parts as its examples allow."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

import abreast_engine.rules  # noqa: F401  (fills the registry)
from abreast_engine.batching import events
from abreast_engine.batching.arguments import Argument, mark_overlaps
from abreast_engine.batching.level import Abandon, Call, Fallback, Level, Randomness, Rows, Task
from abreast_engine.batching.mode import LevelMode
from abreast_engine.batching.tensor import (
    BatchedTensor,
    check_live,
    innermost,
    is_batched,
    memory_of,
    value_of,
)
from abreast_engine.batching.writes import undo
from abreast_engine.errors import VmapError
from abreast_engine.torch_private.dispatch import is_fake, pop_mode, push_mode
from abreast_engine.torch_private.nests import TreeSpec, tree_flatten, tree_unflatten
from abreast_engine.torch_private.transforms import in_dual_level, in_transform


@dataclass(frozen=True, slots=True)
class Part:
    """The outcome for examples that took one path through the function."""

    rows: Rows | None  # their indices, ascending; None for the whole batch
    leaves: list[Any]  # of the result
    batched: list[bool]  # for each leaf: it has the examples along dim 0, or else they share it as it is
    structure: TreeSpec
    error: Exception | None = None  # what the function raised for them, in place of a result


def run_in_parts(fn: Callable[..., Any], args: tuple[Any, ...], fallback: Fallback = "loop") -> list[Part]:
    """Runs `fn(*args)` with every tensor in `args` batched at dim 0, and with independent draws."""
    leaves, structure = tree_flatten(args)
    dims = [0 if isinstance(leaf, Tensor) else None for leaf in leaves]
    size = next(leaf.shape[0] for leaf in leaves if isinstance(leaf, Tensor))
    call = Call(size, "different", fallback)
    return list(Runner(call, lambda leaves: fn(*tree_unflatten(leaves, structure)), leaves, dims).parts())


class Runner:
    """Calls `fn(leaves)` until every example has an outcome."""

    def __init__(
        self, call: Call, fn: Callable[[list[Any]], Any], leaves: list[Any], dims: Sequence[int | None]
    ) -> None:
        self.call, self.fn, self.leaves = call, fn, leaves
        self.arguments = {i: Argument(leaves[i], dim) for i, dim in enumerate(dims) if dim is not None}
        self.shared = [
            leaf for leaf, dim in zip(leaves, dims, strict=True) if dim is None and isinstance(leaf, Tensor)
        ]
        call.traced = any(is_fake(innermost(argument.tensor)) for argument in self.arguments.values())

    def parts(self, chunk_size: int | None = None) -> Iterator[Part]:
        tasks, size = self.call.tasks, self.call.size
        if chunk_size is None or size <= chunk_size:
            tasks.append(Task(None))
        else:
            tasks += [
                Task(np.arange(i, min(i + chunk_size, size))) for i in reversed(range(0, size, chunk_size))
            ]
        while tasks:
            task = tasks.pop()
            if self.call.overwritten:
                for tensor in self.shared:
                    undo(self.call.overwritten.pop(memory_of(tensor), []))
            if task.alone:
                yield from self._run_alone(task)
            elif part := self._run_batched(task):
                yield part

    def _run_batched(self, task: Task) -> Part | None:
        level = Level(self.call, task)
        mark_overlaps(list(self.arguments.values()), self.shared)
        try:
            self._check_batchable(level)
            leaves = list(self.leaves)
            for position, argument in self.arguments.items():
                leaves[position] = argument.enter(level)
            part = self._run(level, leaves)
            for argument in self.arguments.values():
                argument.leave(level)
            return part
        except Abandon as signal:
            if signal is not level.stop:
                raise
            return None
        finally:
            level.live, level.mode = False, None

    def _check_batchable(self, level: Level) -> None:
        if in_transform() or in_dual_level():
            level.run_alone("torch.func", "a transform outside vmap cannot see through batched tensors")

    def _run_alone(self, task: Task) -> Iterator[Part]:
        for argument in self.arguments.values():
            argument.restore(task.rows)
        for row in range(self.call.size) if task.rows is None else task.rows.tolist():
            leaves = list(self.leaves)
            for position, argument in self.arguments.items():
                leaves[position] = argument.tensor.select(argument.dim, row)
            yield self._run(Level(self.call, Task(np.array([row]), task.draws, alone=True)), leaves)

    def _run(self, level: Level, leaves: list[Any]) -> Part:
        result, error = None, None
        level.mode = LevelMode(level)
        push_mode(level.mode)
        try:
            result = self.fn(leaves)
        except VmapError:
            raise
        except Exception as raised:
            error = raised
        finally:
            pop_mode()
        if level.stop is not None:
            raise level.stop
        outputs, structure = tree_flatten(result)
        batched = [is_batched(leaf, level) or (level.alone and isinstance(leaf, Tensor)) for leaf in outputs]
        return Part(level.rows, [_unwrapped(leaf, level) for leaf in outputs], batched, structure, error)


def _unwrapped(leaf: Any, level: Level) -> Any:
    if level.alone and isinstance(leaf, Tensor):
        return leaf.unsqueeze(0)
    if is_batched(leaf, level):
        value = value_of(leaf)
        return value if leaf.bdim == 0 else value.movedim(leaf.bdim, 0)
    if type(leaf) is BatchedTensor:
        check_live(leaf.level, "the function's result")
    return leaf
