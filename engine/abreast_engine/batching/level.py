"""The state of one vmap call, and of one run of its function over some of the examples."""

import itertools
import weakref
from collections.abc import Callable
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
from abreast_engine.torch_private.transforms import in_dual_level, transforms_on

Randomness = Literal["error", "same", "different"]
Fallback = Literal["loop", "error"]
Rows = NDArray[np.intp]  # indices of examples in the caller's batch, ascending
UndoLog = dict[int, tuple[Tensor, Tensor]]  # by id, each written tensor and what it held before

# In place of a tensor's rows: it stands in for a view, and has missed a write to the base.
STALE: Rows = np.empty(0, np.intp)

_DEPTHS = itertools.count()
_MOST_GUESSES = 1000


class Abandon(BaseException):
    """Ends a run whose examples are already queued again. `except Exception` lets it pass."""


@dataclass(frozen=True, slots=True)
class Draw:
    op: Op
    rows: Rows | None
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
    births: dict[Op, set[str]] = field(default_factory=dict)  # results to batch from the start, by origin
    index_by_value: bool = False
    guess: int = 0  # stands in for every value that Python asks of an empty batch
    generator_states: dict[tuple[int, torch.device], Tensor] = field(
        default_factory=dict
    )  # before the nth draw
    overwritten: dict[int, UndoLog] = field(default_factory=dict)  # by memory
    watchers: tuple[list[events.Event], ...] = field(default_factory=events.WATCHERS.get)


class Level:
    """One run. When its examples disagree it carries on with some of them, and queues the others."""

    def __init__(self, call: Call, task: Task, transforms: list[Any]) -> None:
        self.call = call
        self.rows = task.rows
        self.size = call.size if task.rows is None else len(task.rows)
        self.alone = task.alone
        self.depth = next(_DEPTHS)  # a level that starts later is further in
        self.transforms = transforms  # those of torch.func that are outside this vmap
        # Inside a mode's handler, autograd is off. These bring back the state of the vmap's caller.
        self.keys = keys = current_keys()
        self.outside = (lambda: transforms_on(transforms, keys())) if transforms else keys
        self.mode: Any = None
        self.live = True
        self.stop: BaseException | None = None  # raised again at the end, should the function swallow it
        self.draws = list(task.draws)
        self.drawn = 0
        self.made: dict[int, tuple[Op, object]] = {}  # the origin of unbatched tensors, by memory
        self.written: set[int] = set()  # outside memory that this run has changed
        self.decomposing = 0
        self.grad_was_on = torch.is_grad_enabled()
        self.in_dual_level = in_dual_level()
        self.has_history = bool(transforms) or self.in_dual_level  # autograd may be tracking some value
        self.history_gap: tuple[str, str, str] | None = None  # see gradients.py: what, why and where
        self.application: Any = None  # see functions.py
        self.guesses = 0
        self.gathered: dict[int, list[weakref.ref[Any]]] = {}  # see indexing.py
        self.admitted = 0  # see outer_transforms.py
        # Each is shown the function's next torch calls, or None at its end, until it returns True.
        self.pending: list[Callable[[Any], bool]] = []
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
        if self.stop is not None:
            raise self.stop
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

    def settle(self, next_call: Any) -> None:
        pending, self.pending = self.pending, []
        self.pending += [step for step in pending if not step(next_call)]

    def index_by_value(self) -> NoReturn:
        self.call.index_by_value = True
        self.run_again()

    def guess(self) -> int:
        """An empty batch has no values, but the function must run to give the shapes of its results."""
        self.guesses += 1
        if self.guesses > _MOST_GUESSES:
            self.guess_again()
        return self.call.guess

    def guess_again(self) -> NoReturn:
        if self.call.guess:
            cause = "the batch is empty, and the function does not finish with zeros or ones for its values"
            self.refuse("a branch on data", cause, "Handle an empty batch before calling vmap")
        self.call.guess = 1
        self.run_again()

    def end(self) -> None:
        """Also breaks the cycles that would keep the run's tensors until the next garbage collection."""
        self.live, self.mode, self.stop, self.pending, self.draws = False, None, None, [], []
        self.application = None

    def run_alone(self, what: object, cause: str, *, forced: bool = False, line: str = "") -> NoReturn:
        """Gives up batching these examples. That is a fallback, unless the function itself `forced` it."""
        if self.call.traced or (self.call.fallback == "error" and not forced):
            remedy = 'Pass fallback="loop" to call the function once per example'
            self.refuse(what, cause, remedy, NoRuleError, line)
        if self.size == 0:
            self.refuse(what, f"{cause}, and the batch is empty", "Handle an empty batch before calling vmap")
        events.report(self.call.watchers, "alone", what, line)
        self.run_again(alone=True)

    def refuse(
        self, what: object, cause: str, remedy: str, kind: type[VmapError] = VmapError, line: str = ""
    ) -> NoReturn:
        self.stop = self.stop or kind(explained(what, cause, remedy, line))
        raise self.stop


def explained(what: object, cause: str, remedy: str, line: str = "") -> str:
    return f"vmap: {what} at {line or user_line()}: {cause}. {remedy}."
