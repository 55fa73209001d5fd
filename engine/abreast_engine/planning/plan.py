"""The public `plan`."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from abreast_engine.errors import ImpureError
from abreast_engine.planning import explaining, stacking
from abreast_engine.planning.blocks import Block, form_of, stack
from abreast_engine.planning.eager import Results
from abreast_engine.planning.tiers import Routed, Tier, Tiers
from abreast_engine.programs import nests
from abreast_engine.programs.reachable import reach
from abreast_engine.torch_private.nests import tree_flatten, tree_unflatten
from abreast_engine.torch_private.tensors import raw_bytes


class Failure:
    """Holds what a function raised, which an exception that it returned must not be taken for."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Plan:
    """A snapshot of a per-example function that runs batches of examples as fast as it can, without gradients."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        device: Any = None,
        tier: Tier = "auto",
        follow_weights: bool = True,
        copy_weights: bool = True,
    ) -> None:
        """Without `copy_weights`, the caller promises that no weight will change."""
        if not callable(fn):
            raise TypeError(f"plan takes a function, not a {type(fn).__name__}")
        if tier not in get_args(Tier):
            raise ValueError(f"tier must be one of {', '.join(map(repr, get_args(Tier)))}, not {tier!r}")
        self._fn, self._tier = fn, tier
        self._device = None if device is None else torch.device(device)
        self._follow_weights, self._copy_weights = follow_weights, copy_weights
        self._lock = threading.RLock()
        self.refresh()

    @property
    def tier(self) -> str:
        return explaining.tier_of(self._tiers)

    def refresh(self) -> None:
        """Takes a new snapshot of the function and its weights."""
        with self._lock:
            self._tiers = Tiers(self._fn, self._device, self._tier, self._copy_weights)

    def explain(self) -> str:
        with self._lock:
            return explaining.explain(getattr(self._fn, "__name__", type(self._fn).__name__), self._tiers)

    def weights_digest(self) -> str:
        """Equal in two processes if the function's tensors are."""
        tensors = (x for x in reach([self._tiers.paths.snapshot.fn]).values() if isinstance(x, Tensor))
        digests = sorted(hashlib.sha256(raw_bytes(x)).digest() for x in tensors if x.layout is torch.strided)
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def warm(self, examples: Iterable[Any]) -> None:
        """Blocks until tuning for batches like this one is done."""
        examples = list(examples)
        for _ in range(8):
            self.map(examples, return_exceptions=True)

    def map(self, examples: Iterable[Any], return_exceptions: bool = False) -> list[Any]:
        """Each example's result. An example that is a tuple is the argument list."""
        calls = [nests.arguments_of(example) for example in examples]
        members: dict[Hashable, list[int]] = defaultdict(list)
        leaves: list[list[Any]] = [[] for _ in calls]
        routed = Routed()
        for row, arguments in enumerate(calls):
            try:
                members[nests.flatten(arguments, leaves[row]), form_of(leaves[row])].append(row)
            except (nests.Opaque, RuntimeError):
                routed.direct.append(row)
        blocks: dict[nests.Outline, list[Block]] = defaultdict(list)
        for (outline, _), rows in members.items():  # type: ignore[misc]
            try:
                blocks[outline].append(stack(rows, [leaves[row] for row in rows]))  # type: ignore[has-type]
            except nests.Opaque:
                routed.direct += rows
        results, outcomes = self._run(blocks, routed, len(calls), calls.__getitem__, leaves.__getitem__)
        listed = stacking.listed(results, outcomes, len(calls))
        for row in sorted(outcomes):
            if type(listed[row]) is Failure:
                if not return_exceptions:
                    raise listed[row].error
                listed[row] = listed[row].error
        return listed

    def __call__(self, *stacked: Any) -> Any:
        """Examples along dim 0 of each tensor and array in, stacked results out. Plain values go to all."""
        batch = stacking.Stacked(stacked)
        if not batch.size:
            return stacking.emptied(self(*batch.with_one_example()))
        blocks = {batch.outline: [Block(np.arange(batch.size), batch.tensors)]}
        results, outcomes = self._run(blocks, Routed(), batch.size, batch.arguments, batch.leaves)
        for row in sorted(outcomes):
            if type(outcomes[row]) is Failure:
                raise outcomes[row].error
        return stacking.stacked(results, outcomes)

    def _run(
        self,
        blocks: dict[nests.Outline, list[Block]],
        routed: Routed,
        count: int,
        arguments_at: Callable[[int], tuple[Any, ...]],
        leaves_at: Callable[[int], Sequence[Any]],
    ) -> tuple[list[Results], dict[int, Any]]:
        """The batched results, and the outcome of each row that was called directly."""
        with self._lock:
            if self._follow_weights and not self._tiers.impure and self._tiers.paths.snapshot.is_stale():
                self.refresh()
            tiers = self._tiers
            if not tiers.impure:
                try:
                    for outline, alike in blocks.items():
                        tiers.route(outline, alike, routed)
                    if routed.writes and not _land_writes(routed, count, leaves_at):
                        routed = Routed(direct=list(range(count)))
                    fn = tiers.paths.snapshot.fn
                    outcomes = {row: _call(fn, arguments_at(row)) for row in sorted(routed.direct)}
                    if routed.ran_python or outcomes:
                        tiers.paths.watch.check_state()
                    return routed.results, outcomes
                except ImpureError as error:
                    tiers.become_impure(error)
            return [], {row: _call(self._fn, arguments_at(row)) for row in range(count)}


def plan(fn: Callable[..., Any], *, device: Any = None, tier: Tier = "auto") -> Plan:
    """Captures `fn`, written for one example, when it first runs, and replays it on batches."""
    return Plan(fn, device=device, tier=tier)


def _call(fn: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        with torch.enable_grad():
            result = fn(*arguments)
    except Exception as error:
        return Failure(error)
    leaves, structure = tree_flatten(result)
    return tree_unflatten([_owned(leaf) for leaf in leaves], structure)


def _owned(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _land_writes(routed: Routed, count: int, leaves_at: Callable[[int], Sequence[Any]]) -> bool:
    """Copies changed arguments back. False if some share memory, where only the order of a loop is right."""
    tensors = [
        nests.as_tensor(x)
        for row in range(count)
        for x in leaves_at(row)
        if isinstance(x, Tensor | np.ndarray)
    ]
    spans = sorted(
        (
            x.data_ptr(),
            x.data_ptr()
            + x.itemsize * sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)),
        )
        for x in tensors
        if x.numel()
    )
    if any(later[0] <= earlier[1] for earlier, later in zip(spans, spans[1:], strict=False)):
        return False
    with torch.no_grad():
        for positions, block in routed.writes:
            for index, row in enumerate(block.rows.tolist()):
                for position, changed in zip(positions, block.example(index), strict=True):
                    target = leaves_at(row)[position]
                    target[...] = changed if isinstance(target, Tensor) else changed.numpy(force=True)
    return True
