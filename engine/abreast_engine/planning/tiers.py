"""Sends each example of one snapshot to the fastest tier that gives it what a direct call would."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from abreast_engine.batching.events import Event, watch
from abreast_engine.errors import CaptureError, ImpureError, LoopError, first_line
from abreast_engine.planning.blocks import Block
from abreast_engine.planning.direct import Failure, call_directly
from abreast_engine.planning.eager import Results, run_under_vmap
from abreast_engine.planning.runner import Runner
from abreast_engine.planning.sharing import runner_for
from abreast_engine.programs import nests
from abreast_engine.programs.agreement import agree, loosest
from abreast_engine.programs.capture import Call, Expected, Path
from abreast_engine.programs.paths import Paths
from abreast_engine.programs.purity import Trial

Tier = Literal["auto", "plan", "vmap", "loop"]

# Past any of these no more paths are captured, so a stream of new shapes cannot hold work up.
MAX_PATHS = 16
MAX_FIXED_LENGTHS = 3
MAX_CAPTURE_SECONDS = 20.0
MAX_REPEATS = 4  # of one decision within a path; past it, eager splitting is cheaper than a path per count
_MAX_EVENTS = 32


@dataclass(slots=True)
class Routed:
    results: list[Results] = field(default_factory=list)
    # Positions of arguments, and their new values.
    writes: list[tuple[list[int], Block]] = field(default_factory=list)
    direct: list[int] = field(default_factory=list)  # rows to call the function on, one by one


class Tiers:
    def __init__(
        self, fn: Callable[..., Any], device: torch.device | None, tier: Tier, copy_tensors: bool
    ) -> None:
        self.paths = Paths(fn, max_repeats=MAX_REPEATS, copy_tensors=copy_tensors)
        self.runners: dict[Path, Runner] = {}
        self.device, self.strict = device, tier == "plan"
        chosen = f'tier="{tier}" was asked for'
        # Why some examples run below the plan tier, and why below the vmap tier.
        self.not_planned: str | None = chosen if tier in ("vmap", "loop") else None
        self.not_batched: str | None = chosen if tier == "loop" else None
        self.impure = False
        self.events: dict[Event, None] = {}
        self.can_capture = tier in ("auto", "plan")
        self._trial: Trial | None = None  # the first that succeeded
        self._vmap_checked = False

    @property
    def home(self) -> torch.device | None:
        """Where examples must be moved for the function's own Python to run, if a device was asked for."""
        return self.device and self.paths.snapshot.device

    def route(self, outline: nests.Outline, blocks: list[Block], routed: Routed) -> None:
        """Raises ImpureError, after which every example must be a direct call of the original function."""
        for known in self.paths.known.get(outline, ()):
            blocks = self._run_path(known, blocks, routed)
        failures = 0
        while blocks and (self.can_capture or self._trial is None):
            call = Call(outline, self._at_home(outline, blocks[0][:1]).example())
            trial = self.paths.trial(call)
            if trial.error is not None:  # where errors are common, watching each one would be slow
                blocks, failures = _without_first(blocks, 2 ** (failures // 4), routed), failures + 1
                continue
            self._trial, failures = self._trial or trial, 0
            path = self._capture(call, trial)
            if path is None and not self.can_capture:
                break
            if path is None:
                self._run_unplanned(outline, blocks.pop(0), routed)
                continue
            row = blocks[0].rows[0]
            blocks = sorted(self._run_path(path, blocks, routed), key=lambda block: block.rows[0] != row)
            if blocks and blocks[0].rows[0] == row:  # a near-tie that falls the other way in a batch
                blocks = _without_first(blocks, 1, routed)
        for block in blocks:
            self._run_unplanned(outline, block, routed)

    def call_directly(self, arguments: tuple[Any, ...]) -> Any:
        """The result, in memory of its own, or a Failure."""
        snapshot = self.paths.snapshot
        if self.impure:
            return call_directly(snapshot.original, arguments, self.home, True)
        uses_autograd = self._trial is None or self._trial.uses_autograd
        arguments = tuple(map(snapshot.twin_of, arguments))
        outcome = call_directly(snapshot.fn, arguments, self.home, uses_autograd)
        if type(outcome) is Failure and not uses_autograd and "grad" in str(outcome.error):
            return call_directly(snapshot.fn, arguments, self.home, True)  # on this path it needs gradients
        return outcome

    def become_impure(self, error: ImpureError) -> None:
        if self.strict:
            raise error
        self.not_planned = self.not_batched = str(error)
        self.impure = True
        self.runners.clear()

    def _run_path(self, path: Path, blocks: list[Block], routed: Routed) -> list[Block]:
        if not blocks:
            return blocks
        foreign = (
            [] if self.device else [block for block in blocks if not path.is_for_devices_of(block.tensors)]
        )
        outcomes = self.runners[path].run([block for block in blocks if block not in foreign])
        count = len(path.kinds)
        for block in outcomes.done:
            leaves = (
                block.tensors[:count]
                if self.device
                else list(map(torch.Tensor.to, block.tensors, path.devices))
            )
            routed.results.append(Results(path.outline, Block(block.rows, leaves), path))
            if path.written:
                routed.writes.append((path.written, Block(block.rows, block.tensors[count:])))
        routed.direct += outcomes.failed  # for the function's own error, or its own handling of it
        return outcomes.missed + foreign

    def _capture(self, call: Call, trial: Trial) -> Path | None:
        if not self.can_capture:
            return None
        path = None
        try:
            if not call.tensors:
                raise CaptureError("its examples hold no tensor or number")
            if _most_fixed_lengths(self.paths.known.get(call.outline, [])) >= MAX_FIXED_LENGTHS:
                self._stop_capturing()
                raise CaptureError("it uses a length as a Python int, so that each length is another program")
            if self.paths.captures >= MAX_PATHS or self.paths.seconds > MAX_CAPTURE_SECONDS:
                self._stop_capturing()
                raise CaptureError(
                    self.not_planned or f"its examples take over {self.paths.captures} paths through it"
                )
            path = self.paths.capture(call, trial)
            self.runners[path] = runner_for(path, self.device or path.device)
        except CaptureError as error:
            if self.strict or isinstance(error, ImpureError):
                raise
            self.not_planned = str(error)
            is_a_case_apart = any(size < 2 for tensor in call.tensors for size in tensor.shape)
            if isinstance(error, LoopError) or not (self.runners or is_a_case_apart):
                self._stop_capturing()
        return path

    def _at_home(self, outline: nests.Outline, block: Block) -> Block:
        pairs = zip(block.tensors, nests.leaf_kinds(outline), strict=True)
        return Block(
            block.rows, [x.to(self.home) if self.home and kind is torch.Tensor else x for x, kind in pairs]
        )

    def _stop_capturing(self) -> None:
        """Paths that depend on values go too: trying each in turn would cost more than it saves."""
        self.can_capture = False
        for paths in self.paths.known.values():
            paths[:] = [path for path in paths if not path.has_conditions]
        self.runners = {path: runner for path, runner in self.runners.items() if not path.has_conditions}

    def _run_unplanned(self, outline: nests.Outline, block: Block, routed: Routed) -> None:
        if not block.tensors and not self.runners:
            self.not_batched = self.not_planned
        if self.not_batched is None and len(block) > 1 and block.tensors:
            try:
                results, left = self._run_under_vmap(outline, self._at_home(outline, block))
            except ImpureError:
                raise
            except Exception as error:
                self.not_batched = first_line(error)
            else:
                routed.results += [
                    Results(each.outline, each.block.beside(block)) if self.home else each for each in results
                ]
                routed.direct += left
                return
        routed.direct += block.rows.tolist()

    def _run_under_vmap(self, outline: nests.Outline, block: Block) -> tuple[list[Results], list[int]]:
        assert self._trial is not None
        if np.ndarray in nests.leaf_kinds(outline):
            raise CaptureError("it takes NumPy arrays, which only a plan can batch: pass it tensors")
        if self._trial.uses_higher_order_ops:
            raise CaptureError("it uses a higher-order op")
        if not self._vmap_checked and self.paths.watch.may_have_effects:
            raise CaptureError("it may use chance, the clock or I/O on a path that has not been watched")
        with watch() as events:
            results, left = run_under_vmap(self.paths.snapshot.fn, outline, block, self._trial)
        self.events = dict.fromkeys(list(self.events | dict.fromkeys(events))[:_MAX_EVENTS])
        if results and not self._vmap_checked:
            self._check(outline, block, results[0])
        return results, left

    def _check(self, outline: nests.Outline, block: Block, results: Results) -> None:
        """Compares one example with a direct call."""
        trial = self.paths.trial(
            Call(outline, block.example(block.rows.tolist().index(results.block.rows[0])))
        )
        if trial.error is None:
            expected = Expected.of(trial)
            reached = [*block.tensors, *self.paths.watch.state.reached]
            precision = loosest([torch.float32, *(x.dtype for x in reached if isinstance(x, torch.Tensor))])
            same = agree(results.block.example(), expected.results, None if trial.draws else precision)
            self._vmap_checked = same and expected.outline == results.outline
        if not self._vmap_checked:
            raise CaptureError("under vmap it gave another outcome than a direct call")


def _most_fixed_lengths(paths: list[Path]) -> int:
    """The most sizes, other than 0 and 1, that paths have been tied to along any one dim."""
    sizes = defaultdict(set)
    for path in paths:
        for position, value in enumerate(path.signature.inputs):
            for dim, size in enumerate(value.shape):
                if isinstance(size, int) and size > 1:
                    sizes[position, dim, value.ndim].add(size)
    return max(map(len, sizes.values()), default=0)


def _without_first(blocks: list[Block], count: int, routed: Routed) -> list[Block]:
    routed.direct += blocks[0].rows[:count].tolist()
    return ([blocks[0][count:]] if len(blocks[0]) > count else []) + blocks[1:]
