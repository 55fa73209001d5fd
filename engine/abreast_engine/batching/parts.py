"""Runs a function over a batch, in as few parts as its examples allow."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from abreast_engine.batching.arguments import Arguments, Ragged
from abreast_engine.batching.gradients import check_results
from abreast_engine.batching.level import Abandon, Call, Level, Rows, Task
from abreast_engine.batching.mode import LevelMode
from abreast_engine.batching.op_facts import tensors_in
from abreast_engine.batching.python_calls import PythonCalls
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
from abreast_engine.torch_private.dispatch import is_fake, pop_mode, push_mode, read_wrapper_memory
from abreast_engine.torch_private.nests import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from abreast_engine.torch_private.transforms import transforms_off

_PLAIN = (Tensor, np.ndarray, str, bytes, int, float, type(None))


@dataclass(slots=True)
class Part:
    """The outcome for examples that took one path through the function."""

    rows: Rows | None  # their indices, ascending; None for the whole batch
    leaves: list[Any]  # of the result
    batched: list[bool]  # for each leaf: it has the examples along dim 0, or else they share it as it is
    structure: TreeSpec
    error: Exception | None = None  # what the function raised for them, in place of a result


def run_in_parts(fn: Callable[..., Any], args: tuple[Any, ...], fewest: int = 1) -> list[Part]:
    """Runs `fn(*args)` with every tensor in `args` batched at dim 0, and with independent draws.

    A part that splits off with fewer than `fewest` examples is left out, unless it has draws to replay.
    """
    leaves, structure = tree_flatten(args)
    dims = [0 if isinstance(leaf, Tensor) else None for leaf in leaves]
    call = Call(leaves[dims.index(0)].size(0), "different", "loop")
    runner = Runner(call, lambda leaves: fn(*tree_unflatten(leaves, structure)), Arguments(leaves, dims))
    runner.fewest = fewest
    return list(runner)


class Runner:
    """Calls `fn(leaves)` until every example has an outcome, and yields the parts."""

    def __init__(
        self, call: Call, fn: Callable[[list[Any]], Any], arguments: Arguments, chunk_size: int | None = None
    ) -> None:
        self.call, self.fn, self.arguments = call, fn, arguments
        self.last_wanted: int | None = None  # set to skip the examples after this one
        self.fewest = 1
        call.traced = any(is_fake(innermost(argument.tensor)) for argument in arguments.batched.values())
        call.tasks += [Task(rows) for rows in reversed(self._first_groups(chunk_size))]

    def _first_groups(self, chunk_size: int | None) -> list[Any]:
        ragged = [argument for argument in self.arguments.batched.values() if isinstance(argument, Ragged)]
        if not ragged and (chunk_size is None or self.call.size <= chunk_size):
            return [None]
        alike: dict[Any, Any] = {} if ragged else {(): range(self.call.size)}
        for row in range(self.call.size) if ragged else ():
            alike.setdefault(tuple(argument.example(row).shape for argument in ragged), []).append(row)
        step = chunk_size or self.call.size
        return [np.array(rows[i : i + step]) for rows in alike.values() for i in range(0, len(rows), step)]

    def __iter__(self) -> Iterator[Part]:
        while self.call.tasks:
            task = self.call.tasks.pop()
            if task.rows is not None and not self._wanted(task.rows[0]):
                continue
            if task.rows is not None and len(task.rows) < self.fewest and not task.draws:
                continue
            for tensor in self.arguments.shared if self.call.overwritten else ():
                undo(self.call.overwritten.pop(memory_of(tensor), {}))
            if task.alone:
                yield from self._run_alone(task)
            elif part := self._run_batched(task):
                yield part

    def _wanted(self, row: int) -> bool:
        return self.last_wanted is None or row <= self.last_wanted

    def _run_batched(self, task: Task) -> Part | None:
        with transforms_off() as transforms:
            level = Level(self.call, task, transforms)
            try:
                leaves = self.arguments.enter(level)
                with PythonCalls(level):
                    result, error = self._outcome(level, leaves)
                if error is not None:
                    _doubt(level, error)
                if level.history_gap:
                    written = [self.arguments.wrappers[i] for i in self.arguments.written]
                    check_results(level, [tree_leaves(result), written])
                part = _part(level, result, error)
                self.arguments.leave(level)
                return part
            except Abandon as signal:
                if signal is not level.stop:
                    raise
                return None
            finally:
                level.end()
                self.arguments.wrappers.clear()

    def _run_alone(self, task: Task) -> Iterator[Part]:
        rows = np.arange(self.call.size) if task.rows is None else task.rows
        self.arguments.restore(rows)
        for row in filter(self._wanted, rows.tolist()):
            level = Level(self.call, Task(np.array([row]), task.draws, alone=True), [])
            try:
                yield _part(level, *self._outcome(level, self.arguments.alone(row)))
            finally:
                level.end()

    def _outcome(self, level: Level, leaves: list[Any]) -> tuple[Any, Exception | None]:
        # An example that runs alone needs the mode only to see its draws.
        watched = not level.alone or level.draws or self.call.randomness != "different"
        result, error = None, None
        if watched:
            level.mode = LevelMode(level)
            push_mode(level.mode)
        try:
            result = self.fn(leaves)
            if level.pending:
                level.settle(None)
        except VmapError:
            raise
        except Exception as raised:
            error = raised
        finally:
            if watched:
                pop_mode()
        if level.stop is not None:
            raise level.stop
        return result, error


def _doubt(level: Level, error: Exception) -> None:
    """Ends the run if the function's error may be our doing."""
    if level.guesses:
        level.guess_again()
    if read_wrapper_memory(error):
        level.run_alone("compiled code", "it needs an example's own memory", forced=True)
    if level.transforms:
        level.run_alone("torch.func", f"the function fails when batched under this transform ({error!r})")


def _part(level: Level, result: Any, error: Exception | None) -> Part:
    leaves, structure = tree_flatten(result)
    opaque = [leaf for leaf in (*leaves, *(error.args if error else ())) if not isinstance(leaf, _PLAIN)]
    if not level.alone and _holds_batched(level, [*opaque, *tensors_in(error.args if error else ())]):
        level.run_alone("the function's outcome", "it holds a tensor inside an object", forced=True)
    batched = [is_batched(leaf, level) and leaf.held is None for leaf in leaves]
    return Part(level.rows, [_unwrapped(leaf, level) for leaf in leaves], batched, structure, error)


def _holds_batched(level: Level, objects: list[Any]) -> bool:
    """Whether a batched tensor hides in objects that are not nests, where it cannot be unwrapped."""
    seen: set[int] = set()
    while objects:
        if is_batched(item := objects.pop(), level):
            return True
        if id(item) not in seen and not isinstance(
            item, (*_PLAIN, type, ModuleType, FunctionType, FrameType)
        ):
            seen.add(id(item))
            objects += gc.get_referents(item)
    return False


def _unwrapped(leaf: Any, level: Level) -> Any:
    if type(leaf) is not BatchedTensor:
        return leaf
    check_live(leaf.level, "the function's result")
    if leaf.level is not level:
        return leaf
    if leaf.held is not None:
        return leaf.held
    with level.outside():
        value = value_of(leaf)
        return value if leaf.bdim == 0 else value.movedim(leaf.bdim, 0)
