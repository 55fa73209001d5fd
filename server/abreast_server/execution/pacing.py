"""What a worker learns from timing one function: how many examples make a slice, and when threads pay."""

import math
import statistics
from collections import deque

from abreast.budget import Budget

_FIRST_SLICE = 64
_LARGEST_SLICE = 1 << 20
# Waking other threads for less work than this gains nothing, and they spin on cores that the front needs.
_CHEAP_SECONDS = 0.001
# Threads also lose while callers keep the other cores busy, so slices of light examples try both ways.
_LIGHT_SECONDS = 20e-6
_MANY = 512
_TRIAL_ONE_IN = 8
_TIMINGS_KEPT = 3
_WORTHWHILE = 1.25  # times faster


class Pace:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._slices = Budget(_FIRST_SLICE, _LARGEST_SLICE)
        self._cheap = 0  # up to so many examples run on one thread
        self._misses = 0
        self._light = 0  # slices in a row
        self._timings = {count: deque([0.0], _TIMINGS_KEPT) for count in (1, threads)}  # of one example

    def next_slice(self, left: int) -> int:
        """Slices are equal, since a small last one would be slow for what it holds."""
        return math.ceil(left / max(round(left / self._slices.size), 1))

    def threads_for(self, examples: int) -> int:
        if examples <= self._cheap:
            return 1
        if examples < _MANY or not self._light:
            return self._threads
        one, every = (statistics.median_high(self._timings[count]) for count in (1, self._threads))
        is_trial = self._light % _TRIAL_ONE_IN == 0
        return 1 if (one < _WORTHWHILE * every) != is_trial else self._threads

    def record(self, examples: int, threads: int, seconds: float) -> None:
        if not examples:
            return
        self._slices.record(examples, seconds)
        if examples >= _MANY:
            self._timings[threads].append(seconds / examples)
            self._light = self._light + 1 if seconds < _LIGHT_SECONDS * examples else 0
        if seconds < _CHEAP_SECONDS:
            self._cheap, self._misses = max(self._cheap, 2 * examples), 0
        elif examples <= self._cheap and seconds > 4 * _CHEAP_SECONDS:
            self._misses += 1
            if self._misses > 2:  # one slow batch may be a capture, or a busy machine
                self._cheap = examples // 2
