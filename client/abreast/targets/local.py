"""A callable, run in this process."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from abreast.jobs.inputs import CHUNK_BYTES, copy_of
from abreast.targets import Target
from abreast_engine.batching.events import watch
from abreast_engine.planning.plan import Plan

_LARGEST_EAGER_CHUNK = 1 << 17
_EAGER_CHUNK_BYTES = 8 * CHUNK_BYTES  # room for that many sets of a few dozen parameters
_FIRST_CHUNK = 4
_BRANCH = "bool()"
_SAMPLE_ONE_IN = 256
_MOST_SAMPLES = 8


class LocalPlan(Target):
    """Eager vmap runs a loop that stops on its data once for each count of rounds, at any batch size.

    That can be seconds, which no budget of time can cut. So for such a function a chunk is as large as
    keeps the batch's tensors small, and a few examples go first to find out.
    """

    concurrency = 1

    def __init__(self, fn: Callable[..., Any], device: Any, tier: Any) -> None:
        self._plan = Plan(fn, device=device, tier=tier, follow_weights=False)
        self._has_run = False
        self._eager_chunk: int | None = None

    def chunk_size(self, budgeted: int) -> tuple[int, int]:
        if self._eager_chunk and self._eager_chunk > budgeted:
            return self._eager_chunk, _EAGER_CHUNK_BYTES
        return budgeted if self._has_run else _FIRST_CHUNK, CHUNK_BYTES

    def run(self, examples: Sequence[Any], stop: threading.Event) -> list[Any]:
        size = len(examples)
        if self._eager_chunk and size > _SAMPLE_ONE_IN:  # these may need more than earlier examples did
            self._eager_chunk = self._fitting(examples)
            size = max(self._eager_chunk, _SAMPLE_ONE_IN)
        outcomes: list[Any] = []
        with watch() as events:
            while len(outcomes) < len(examples) and not stop.is_set():
                outcomes += self._plan.map(examples[len(outcomes) :][:size], return_exceptions=True)
        self._has_run = True
        causes = {event.cause for event in events}
        # Any other event costs time for each example, and would make a large chunk a long wait.
        if self._plan.tier == "loop" or causes - {_BRANCH}:
            self._eager_chunk = None
        elif causes:
            self._eager_chunk = self._eager_chunk or self._fitting(examples)
        return outcomes

    def _fitting(self, examples: Sequence[Any]) -> int:
        step = max(len(examples) // _MOST_SAMPLES, _SAMPLE_ONE_IN)
        samples = list(map(copy_of, examples[::step]))  # outside the mode, which would count the slice
        with _LargestTensor() as seen:
            for example in samples:
                self._plan.map([example], return_exceptions=True)  # alone, it is a direct call
        return min(max(CHUNK_BYTES // seen.bytes, 1), _LARGEST_EAGER_CHUNK)


class _LargestTensor(TorchFunctionMode):
    bytes = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, torch.Tensor):
                self.bytes = max(self.bytes, each.numel() * each.element_size())
        return result
