"""The public `plan`."""

import hashlib
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, get_args

import torch
from torch import Tensor

from abreast_engine.errors import ChangedStateError, EngineError, ImpureError
from abreast_engine.planning import explaining, stacking
from abreast_engine.planning.direct import Failure, call_directly, land_writes
from abreast_engine.planning.eager import Results
from abreast_engine.planning.executing import Shortcut
from abreast_engine.planning.runner import Runner
from abreast_engine.planning.tiers import Routed, Tier, Tiers
from abreast_engine.programs import nests
from abreast_engine.programs.capture import Path
from abreast_engine.programs.reachable import reach
from abreast_engine.torch_private.tensors import raw_bytes
from abreast_engine.torch_private.tracing import replaying

_MAX_SHORTCUTS = 1024


class Plan:
    """A snapshot of a per-example function, for running batches of examples without gradients."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        device: Any = None,
        tier: Tier = "auto",
        follow_weights: bool = True,
        copy_weights: bool = True,
        stack_numbers: bool = True,
    ) -> None:
        """Without `copy_weights` the weights are shared, so a write that moves no version is half seen.

        Without `stack_numbers`, a stacked call refuses to turn Python numbers that it returns into tensors.
        """
        if not callable(fn):
            raise TypeError(f"plan takes a function, not a {type(fn).__name__}")
        if tier not in get_args(Tier):
            raise ValueError(f"tier must be one of {', '.join(map(repr, get_args(Tier)))}, not {tier!r}")
        self._fn, self._tier = fn, tier
        self._device = None if device is None else torch.device(device)
        if self._device and self._device.type == "cuda" and not torch.cuda.is_available():
            raise EngineError(f"device {device!r} was asked for, but torch finds no CUDA device")
        self._follow_weights, self._copy_weights = follow_weights, copy_weights
        self._stack_numbers = stack_numbers
        self._lock = threading.RLock()
        self._may_settle = True
        self.refresh()

    @property
    def tier(self) -> str:
        return explaining.tier_of(self._tiers)

    def refresh(self) -> None:
        """Takes a new snapshot of the function and its weights."""
        with self._lock:
            self._tiers = Tiers(self._fn, self._device, self._tier, self._copy_weights)
            self._shortcuts: dict[Hashable, tuple[Path, Runner, Shortcut]] = {}

    def explain(self) -> str:
        with self._lock:
            return explaining.explain(getattr(self._fn, "__name__", type(self._fn).__name__), self._tiers)

    def weights_digest(self) -> str:
        """Equal in two processes if the function's tensors are."""
        tensors = (x for x in reach([self._tiers.paths.snapshot.fn]).values() if isinstance(x, Tensor))
        digests = sorted(hashlib.sha256(raw_bytes(x)).digest() for x in tensors if x.layout is torch.strided)
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def warm(self, examples: Iterable[Any]) -> None:
        """Blocks until tuning for such examples is done."""
        listing = stacking.gathered(examples)
        with self._lock:
            tiers = self._current()
            try:
                for outline, blocks in {} if tiers.impure else listing.blocks.items():
                    tiers.route(outline, list(blocks), Routed())
                    for path in tiers.paths.known.get(outline, ()):
                        tiers.runners[path].tune(blocks)
            except ImpureError as error:
                if not (isinstance(error, ChangedStateError) and self._may_settle):
                    self._become_impure(error)
                else:
                    self.refresh()  # the copy has changed; the first real call will tell more

    def map(self, examples: Iterable[Any], return_exceptions: bool = False) -> list[Any]:
        """Each example's result. An example that is a tuple is the argument list."""
        listing = stacking.gathered(examples)
        results, outcomes = self._run(listing)
        for row, outcome in outcomes.items():
            if type(outcome) is Failure:
                if not return_exceptions:
                    raise outcome.error
                outcomes[row] = outcome.error
        return stacking.listed(results, outcomes, listing.size)

    def __call__(self, *stacked: Any) -> Any:
        """Examples along dim 0 of each tensor and array in, stacked results out. Plain values go to all."""
        key = tuple([(x.shape, x.dtype, x.is_cpu) if type(x) is Tensor else None for x in stacked])
        with self._lock:
            self._current()
            if found := self._shortcuts.get(key):
                path, runner, shortcut = found
                try:
                    with runner.lock, replaying():
                        outputs = shortcut(*stacked)
                except Exception:  # the long way finds out whose error it is
                    outputs = None
                if outputs is not None:
                    return (
                        outputs[0] if len(path.outline) == 1 else nests.rebuild(path.outline, iter(outputs))
                    )
            return self._call_the_long_way(stacked, key)

    def _call_the_long_way(self, stacked: tuple[Any, ...], key: tuple[Any, ...]) -> Any:
        batch = stacking.Stacked(stacked)
        if not batch.size:
            return stacking.emptied(self(*batch.with_one_example()))
        results, outcomes = self._run(batch)
        for outcome in outcomes.values():
            if type(outcome) is Failure:
                raise outcome.error
        if len(self._shortcuts) >= _MAX_SHORTCUTS:
            self._shortcuts.clear()
        self._shortcuts.pop(key, None)
        path = results[0].path if len(results) == 1 and not outcomes and None not in key else None
        if path and (runner := self._tiers.runners.get(path)):
            simple = not path.written and all(kind is Tensor for kind in path.kinds)
            placed = self._device or all(device == path.device for device in path.devices)
            with runner.lock:
                if simple and placed and (shortcut := runner.executor.shortcut(stacked)):
                    self._shortcuts[key] = path, runner, shortcut
        return stacking.stacked(results, outcomes, self._stack_numbers)

    def _become_impure(self, error: ImpureError) -> None:
        self._shortcuts.clear()
        self._tiers.become_impure(error)

    def _current(self) -> Tiers:
        if self._follow_weights and not self._tiers.impure and self._tiers.paths.snapshot.is_stale():
            self.refresh()
        return self._tiers

    def _run(self, batch: stacking.Listed | stacking.Stacked) -> tuple[list[Results], dict[int, Any]]:
        """The batched results, and the outcome of each row that was called directly, in order."""
        outcomes: dict[int, Any] = {}
        with self._lock:
            while not (tiers := self._current()).impure:
                try:
                    return self._run_as_pure(tiers, batch, outcomes)
                except ImpureError as error:
                    if isinstance(error, ChangedStateError) and self._may_settle and batch.size:
                        # Perhaps only a first call does, to build a table. Let the function itself make it.
                        self._may_settle = False
                        outcomes[0] = call_directly(self._fn, batch.arguments(0), tiers.home, True)
                        self.refresh()
                    else:
                        self._become_impure(error)
            rows = range(len(outcomes), batch.size)
            return [], outcomes | {row: tiers.call_directly(batch.arguments(row)) for row in rows}

    @staticmethod
    def _run_as_pure(
        tiers: Tiers, batch: stacking.Listed | stacking.Stacked, done: dict[int, Any]
    ) -> tuple[list[Results], dict[int, Any]]:
        """`done` holds the first row's outcome, or nothing."""
        routed, watch = Routed(direct=list(batch.unstackable)), tiers.paths.watch
        if tiers.not_planned:
            watch.note_state()
        for outline, blocks in batch.blocks.items():
            rest = [block[1:] if done and block.rows[0] == 0 else block for block in blocks]
            tiers.route(outline, [block for block in rest if len(block)], routed)
        if routed.writes and not land_writes(routed.writes, batch.size, batch.leaves):
            routed = Routed(direct=list(range(batch.size)))
        direct = sorted({*routed.direct} - {*done})
        if direct and not tiers.not_planned:
            watch.note_state()
        outcomes = {row: tiers.call_directly(batch.arguments(row)) for row in direct}
        if direct or tiers.not_planned:
            watch.state.check()
        return routed.results, done | outcomes


def plan(fn: Callable[..., Any], *, device: Any = None, tier: Tier = "auto") -> Plan:
    """Captures `fn`, written for one example, when it first runs, and replays it on batches."""
    return Plan(fn, device=device, tier=tier)
