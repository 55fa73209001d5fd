"""What a worker learns from timing one function: how many examples make a slice, and when threads pay."""

import time

import torch

from abreast.budget import Budget

_FIRST_SLICE = 64
_LARGEST_SLICE = 1 << 20
# Waking other threads for less work than this gains nothing, and they spin on cores that the front needs.
_CHEAP_SECONDS = 0.001


class Pace:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._slices = Budget(_FIRST_SLICE, _LARGEST_SLICE)
        self._cheap = 0  # up to so many examples run on one thread
        self._misses = 0

    @property
    def slice_size(self) -> int:
        return self._slices.size

    def begin(self, examples: int) -> float:
        """Sets the threads for so many examples, and returns the time."""
        threads = 1 if examples <= self._cheap else self._threads
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        return time.perf_counter()

    def record(self, examples: int, seconds: float) -> None:
        if not examples:
            return
        self._slices.record(examples, seconds)
        if seconds < _CHEAP_SECONDS:
            self._cheap, self._misses = max(self._cheap, 2 * examples), 0
        elif examples <= self._cheap and seconds > 4 * _CHEAP_SECONDS:
            self._misses += 1
            if self._misses > 2:  # one slow batch may be a capture, or a busy machine
                self._cheap = examples // 2
