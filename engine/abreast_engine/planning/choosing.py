"""Chooses between implementations by timing them on the work that comes, so that no run is wasted."""

import time
from collections.abc import Callable, Hashable
from typing import Any

TRIALS = 3  # the first run of a kernel often compiles it, and any run may be interrupted
_HOPELESS = 3.0  # times slower than the best, after two runs


class Contest:
    """The race between `count` implementations, held once for each doubling of the size of the work."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.winners: dict[Hashable, int] = {}
        self._times: dict[Hashable, list[list[float]]] = {}

    def run(self, candidates: list[Callable[..., Any]], size: int, *args: Any) -> Any:
        bucket = size.bit_length()
        winner = self.winners.get(bucket)
        if winner is not None:
            return candidates[winner](*args)
        times = self._times.setdefault(bucket, [[] for _ in range(self.count)])
        turn = min(self._contenders(times), key=lambda index: len(times[index]), default=0)
        start = time.perf_counter()
        result = candidates[turn](*args)
        times[turn].append((time.perf_counter() - start) / max(size, 1))
        if not self._contenders(times):
            self.winners[bucket] = min(range(self.count), key=lambda index: min(times[index]))
        return result

    @property
    def is_settled(self) -> bool:
        return self._times.keys() <= self.winners.keys()

    @staticmethod
    def _contenders(times: list[list[float]]) -> list[int]:
        best = min((min(runs) for runs in times if runs), default=0.0)
        return [
            index
            for index, runs in enumerate(times)
            if len(runs) < 2 or (len(runs) < TRIALS and min(runs) < _HOPELESS * best)
        ]
