"""Runs chunks on background threads, and holds their outcomes until they are read."""

import atexit
import threading
import time
import weakref
from concurrent.futures import CancelledError
from typing import Any

from abreast.budget import AIM_SECONDS, Budget
from abreast.jobs.inputs import CHUNK_BYTES, Source, fitting
from abreast.jobs.progress import ProgressBar
from abreast.targets import Target

FIRST_CHUNK = 32
LARGEST_CHUNK = 4096
_LARGEST_UNBOUNDED_CHUNK = 16384
CHUNKS_AHEAD = 8
NOT_FINISHED = "the job has not finished in time; it goes on running"
_RESULT_BYTES = 2 * CHUNK_BYTES  # of one chunk

_live: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


class Pipeline:
    def __init__(self, target: Target, source: Source, bar: ProgressBar) -> None:
        self._source, self._bar = source, bar
        # Inputs of known length run to their end unread, as futures do, unless their reader streams them.
        self.bounded = source.total is None
        # A chunk's time includes its wait behind the others in flight, and the server gains from full slices.
        aim = AIM_SECONDS * (2 * target.concurrency - 1)
        self._budget = Budget(FIRST_CHUNK, _LARGEST_UNBOUNDED_CHUNK, aim)
        self._results_fitting = FIRST_CHUNK
        self._stop = threading.Event()
        self._taking = threading.Lock()
        self._changed = threading.Condition()
        self._finished: dict[int, list[Any]] = {}  # by the index of the chunk's first example
        self._taken = 0
        self._ahead = 0  # chunks that have been taken and not read
        self._read = 0  # examples
        self._error: BaseException | None = None
        self._running = target.concurrency
        self._threads = [
            threading.Thread(target=self._work, args=(target,), name="abreast-job", daemon=True)
            for _ in range(target.concurrency)
        ]
        _live.add(self)
        for thread in self._threads:
            thread.start()

    def next_chunk(self, start: int | None, deadline: float | None) -> tuple[int, list[Any]] | None:
        """The outcomes from index `start`, or with None any that are ready. None after the last."""

        def ready() -> bool:
            return bool(self._finished) if start is None else start in self._finished

        with self._changed:
            seconds = None if deadline is None else deadline - time.monotonic()
            if not self._changed.wait_for(lambda: ready() or self.done(), seconds):
                raise TimeoutError(NOT_FINISHED)
            if self.cancelled():
                raise CancelledError("the job was cancelled")
            if ready():
                start = next(iter(self._finished)) if start is None else start
                self._ahead -= 1
                self._read += len(self._finished[start])
                self._changed.notify_all()
                return start, self._finished.pop(start)
            if self._error:
                raise self._error
            return None

    def cancel(self) -> bool:
        with self._changed:
            if self._running:
                self._stop.set()
                self._finished.clear()
                self._bar.close()
                self._changed.notify_all()
        self._source.close()
        return self.cancelled()

    def cancelled(self) -> bool:
        return self._stop.is_set()

    def done(self) -> bool:
        return not self._running or self.cancelled()

    def _work(self, target: Target) -> None:
        try:
            while self._run_chunk(target):
                pass
        except BaseException as error:
            self._error = self._error or error
        self._source.close()
        with self._changed:
            self._running -= 1
            if not self._running:
                self._bar.close()
            self._changed.notify_all()

    def _has_room(self) -> bool:
        few = self._ahead < CHUNKS_AHEAD and self._taken - self._read < CHUNKS_AHEAD * LARGEST_CHUNK
        return few or not self.bounded

    def _run_chunk(self, target: Target) -> bool:
        with self._taking:
            with self._changed:
                self._changed.wait_for(lambda: self._has_room() or self._error or self.cancelled())
            size = min(self._budget.size, self._results_fitting)
            size, room = target.chunk_size(min(size, LARGEST_CHUNK) if self.bounded else size)
            if self._error or self.cancelled() or not len(examples := self._source.take(size, room)):
                return False
            with self._changed:
                self._ahead += 1
                start, self._taken = self._taken, self._taken + len(examples)
        began = time.monotonic()
        outcomes = target.run(examples, self._stop)
        with self._changed:
            self._budget.record(len(examples), time.monotonic() - began)
            self._results_fitting = min(
                fitting(each, _RESULT_BYTES) for each in (outcomes[:1], outcomes[-1:])
            )
            self._finished[start] = outcomes
            self._bar.advance(len(outcomes))
            self._changed.notify_all()
        return True


@atexit.register
def _wind_down() -> None:
    """A daemon thread that is inside torch when the interpreter ends aborts the process."""
    pipelines = list(_live)
    for pipeline in pipelines:
        pipeline.cancel()
    for pipeline in pipelines:
        for thread in pipeline._threads:
            thread.join(5)
