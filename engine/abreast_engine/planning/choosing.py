"""Chooses between implementations by timing them on the work that comes, so that no run is wasted."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

_FEWEST_RUNS = 2  # the first run of a kernel often compiles it
_MOST_RUNS = 9
_ENOUGH_SECONDS = 0.01
_HOPELESS = 3.0  # times slower than the best

_trials = itertools.count()


class Contest:
    """A race, held once for each doubling of the size of the work."""

    def __init__(self, *, holds_others: bool = False) -> None:
        self._holds_others = holds_others
        self.winners: dict[int, int] = {}
        self._times: dict[int, list[list[float]]] = {}  # seconds for a unit of work, by bucket and candidate

    def is_decided(self, size: int) -> bool:
        return size.bit_length() in self.winners

    def run(self, candidates: Sequence[Callable[..., Any]], size: int, *args: Any) -> Any:
        bucket = size.bit_length()
        winner = self.winners.get(bucket)
        if winner is not None:
            return candidates[winner](*args)
        times = self._times.setdefault(bucket, [[] for _ in candidates])
        turn = min(_contenders(times, size), key=lambda index: len(times[index]), default=0)
        trial, start = next(_trials), time.perf_counter()
        result = candidates[turn](*args)
        seconds = time.perf_counter() - start
        if self._holds_others and next(_trials) != trial + 1:
            return result  # slowed by contests within it
        times[turn].append(seconds / size)
        if not _contenders(times, size):
            self.winners[bucket] = min(range(len(times)), key=lambda index: min(times[index]))
        return result


def _contenders(times: list[list[float]], size: int) -> list[int]:
    """Those that have not yet been timed enough. Short runs are the noisiest, and the cheapest to repeat."""
    best = min((min(runs) for runs in times if runs), default=0.0)
    wanted = _MOST_RUNS if best * size * _MOST_RUNS < _ENOUGH_SECONDS else _FEWEST_RUNS + 1
    return [
        index
        for index, runs in enumerate(times)
        if len(runs) < _FEWEST_RUNS or (len(runs) < wanted and min(runs) < _HOPELESS * best)
    ]
