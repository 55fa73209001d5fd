"""The state of one vmap call, and of one run of its function over some of the examples."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast_engine.batching import events
from abreast_engine.errors import NoRuleError, VmapError, user_line
from abreast_engine.torch_private.dispatch import current_keys
from abreast_engine.torch_private.ops import Op

Randomness = Literal["error", "same", "different"]
Fallback = Literal["loop", "error"]
Rows = NDArray[np.intp]  # indices of examples in the caller's batch, ascending

_DEPTHS = itertools.count()


class Abandon(BaseException):
    """Ends a run whose examples are already queued again. `except Exception` lets it pass."""


@dataclass(frozen=True, slots=True)
class Draw:
    op: Op
    rows: Rows | None  # None if all examples share the values
    values: list[Tensor]


@dataclass(frozen=True, slots=True)
class Task:
    """Examples that are waiting for a run."""

    rows: Rows | None  # None for the whole batch, whose size may be symbolic
    draws: tuple[Draw, ...] = ()  # what earlier runs drew for them
    alone: bool = False


@dataclass(slots=True)
class Call:
    """What the runs of one vmap call share."""

    size: int
    randomness: Randomness
    fallback: Fallback
    traced: bool = False  # the tensors are fake: they have shapes and no values
    tasks: list[Task] = field(default_factory=list)
    births: dict[Op, set[str]] = field(default_factory=dict)  # results to batch from the start, by shape
    shared_draws: dict[tuple[int, Op, str], Draw] = field(default_factory=dict)
    overwritten: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)  # by memory
    watchers: tuple[list[events.Event], ...] = field(default_factory=events.WATCHERS.get)


class Level:
    """One run. When its examples disagree it carries on with some of them, and queues the others."""

    def __init__(self, call: Call, task: Task) -> None:
        self.call = call
        self.rows = task.rows
        self.size = call.size if task.rows is None else len(task.rows)
        self.alone = task.alone
        self.depth = next(_DEPTHS)  # a level that starts later is further in
        self.keys = current_keys()
        self.mode: Any = None
        self.live = True
        self.stop: BaseException | None = None  # raised again at the end, should the function swallow it
        self.draws = list(task.draws)
        self.drawn = 0
        self.made: dict[int, tuple[Op, torch.Size]] = {}  # the origin of unbatched tensors, by memory
        self.written: set[int] = set()  # outside memory that this run has changed
        self.decomposing = 0
        self.grad_was_on = torch.is_grad_enabled()
        self.has_history = False  # autograd has recorded some batched value
        self._positions: dict[int, tuple[Rows | None, Tensor]] = {}

    def examples(self) -> Rows:
        return np.arange(self.size) if self.rows is None else self.rows

    def positions_in(self, earlier: Rows | None) -> Tensor:
        """Where this run's examples lie in a batch that holds the examples `earlier`."""
        if id(earlier) not in self._positions:
            found = self.examples() if earlier is None else np.searchsorted(earlier, self.examples())
            self._positions[id(earlier)] = earlier, torch.from_numpy(found)
        return self._positions[id(earlier)][1]

    def split(self, groups: list[Rows], cause: object) -> Rows:
        """Carries on with the largest of `groups`, which hold positions in the batch, and returns it."""
        events.report(self.call.watchers, "split", cause)
        kept = max(groups, key=len)
        rows, draws = self.examples(), tuple(self.draws)
        self.call.tasks += [Task(rows[group], draws) for group in reversed(groups) if group is not kept]
        self._positions = {id(self.rows): (self.rows, torch.from_numpy(kept))}
        self.rows, self.size = rows[kept], len(kept)
        if self.has_history:
            # The history so far spans the others too, and 0 * NaN from their rows would reach shared weights.
            self.run_again()
        return kept

    def run_again(self, alone: bool = False) -> NoReturn:
        if self.stop is None:
            self.call.tasks.append(Task(self.rows, tuple(self.draws), alone))
            self.stop = Abandon()
        raise self.stop

    def run_alone(self, what: object, cause: str, *, forced: bool = False) -> NoReturn:
        """Gives up batching these examples. Unless the function's own Python `forced` it, that is a fallback."""
        if self.call.traced or (self.call.fallback == "error" and not forced):
            remedy = 'Pass fallback="loop" to call the function once per example'
            self.refuse(what, cause, remedy, NoRuleError)
        if self.size == 0:
            self.refuse(what, f"{cause}, and the batch is empty", "Handle an empty batch before calling vmap")
        events.report(self.call.watchers, "alone", what)
        self.run_again(alone=True)

    def refuse(self, what: object, cause: str, remedy: str, kind: type[VmapError] = VmapError) -> NoReturn:
        self.stop = self.stop or kind(explained(what, cause, remedy))
        raise self.stop


def explained(what: object, cause: str, remedy: str) -> str:
    return f"vmap: {what} at {user_line()}: {cause}. {remedy}."
