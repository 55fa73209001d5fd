"""Chooses between implementations by timing them on the work that comes, so that no run is wasted."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

_FEWEST_RUNS = 2  # the first run of a kernel often compiles it
_MOST_RUNS = 9
_ENOUGH_SECONDS = 0.01
# Times slower than the best:
_HOPELESS = 3.0
_CLEARLY = 1.15  # in a long run, which is too costly to lose often

_trials = itertools.count()


class Contest:
    """A race, held once for each doubling of the size of the work."""

    def __init__(self, *, holds_others: bool = False, fewest_runs: int = _FEWEST_RUNS) -> None:
        """Where one holds other contests, its first candidate must lose clearly to lose at all."""
        self._holds_others, self._fewest = holds_others, fewest_runs
        self.winners: dict[int, int] = {}
        self._times: dict[int, list[list[float]]] = {}  # seconds for a unit of work, by bucket and candidate
        self._margins: dict[int, float] = {}  # by which long runs were won

    def is_decided(self, size: int) -> bool:
        """A clear win holds for the next size up or down, and a very clear one for more."""
        bucket = size.bit_length()
        for other in () if bucket in self.winners else (bucket - 1, bucket + 1):
            if self._margins.get(other, 1) > _CLEARLY:
                self.winners[bucket], self._margins[bucket] = self.winners[other], self._margins[other] ** 0.5
        return bucket in self.winners

    def run(self, candidates: Sequence[Callable[..., Any]], size: int, *args: Any) -> Any:
        bucket = size.bit_length()
        if bucket in self.winners or self.is_decided(size):
            return candidates[self.winners[bucket]](*args)
        times = self._times.setdefault(bucket, [[] for _ in candidates])
        turn = min(_contenders(times, size, self._fewest), key=lambda index: len(times[index]), default=0)
        trial, start = next(_trials), time.perf_counter()
        result = candidates[turn](*args)
        seconds = time.perf_counter() - start
        if self._holds_others and next(_trials) != trial + 1:
            return result  # slowed by contests within it
        times[turn].append(seconds / size / (_CLEARLY if self._holds_others and not turn else 1))
        if not _contenders(times, size, self._fewest):
            (best, self.winners[bucket]), *rest = sorted(
                (min(runs), index) for index, runs in enumerate(times)
            )
            if rest and _is_long(best * size):
                self._margins[bucket] = rest[0][0] / best
        return result


def _is_long(seconds: float) -> bool:
    return seconds * _MOST_RUNS >= _ENOUGH_SECONDS


def _contenders(times: list[list[float]], size: int, fewest: int) -> list[int]:
    """Those that have not yet been timed enough. Short runs are the noisiest, and the cheapest to repeat."""
    best = min((min(runs) for runs in times if runs), default=0.0)
    wanted, hopeless = (fewest + 1, _CLEARLY**3) if _is_long(best * size) else (_MOST_RUNS, _HOPELESS)
    return [
        index
        for index, runs in enumerate(times)
        if len(runs) < fewest or (len(runs) < wanted and min(runs) < hopeless * best)
    ]
