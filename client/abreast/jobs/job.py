"""The caller's side of a running job."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from abreast.jobs.inputs import Source
from abreast.jobs.pipeline import NOT_FINISHED, Pipeline
from abreast.jobs.progress import ProgressBar
from abreast.targets import Target


class Job:
    """Results on their way. Iterating hands each over once and forgets it; `result` keeps them all."""

    def __init__(self, target: Target, source: Source, bar: ProgressBar) -> None:
        self._pipeline = Pipeline(target, source, bar)
        self._reading = threading.RLock()
        self._kept: list[Any] = []
        self._kept_all = False
        self._first_error: Exception | None = None
        self._unread: deque[tuple[int, Any]] = deque()
        self._fetched = 0
        self._streamed = False
        self._reordered = False
        weakref.finalize(self, self._pipeline.cancel)

    def result(self, timeout: float | None = None, return_exceptions: bool = False) -> list[Any]:
        """Every result, in input order. Raises the first error, unless errors are to be returned."""
        if self._streamed:
            raise RuntimeError("iterating has consumed this job's results: keep them, or use result() alone")
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self._reading.acquire(
            timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        ):
            raise TimeoutError(NOT_FINISHED)
        bounded, self._pipeline.bounded = self._pipeline.bounded, False  # all are to be kept anyway
        try:
            while self._first_error is None or return_exceptions:
                if (chunk := self._fetch(True, deadline)) is None:
                    self._kept_all = True
                    return list(self._kept)
                self._kept += chunk[1]
            raise self._first_error
        finally:
            self._pipeline.bounded = bounded
            self._reading.release()

    def __iter__(self) -> Iterator[Any]:
        """The results in input order, as they arrive."""
        for _, outcome in self._outcomes(in_order=True):
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome

    def as_completed(self, return_exceptions: bool = False) -> Iterator[tuple[int, Any]]:
        """(index, result) pairs, as they arrive."""
        for index, outcome in self._outcomes(in_order=False):
            if isinstance(outcome, Exception) and not return_exceptions:
                raise outcome
            yield index, outcome

    def cancel(self) -> bool:
        """Stops the job. False if it had finished already."""
        return self._pipeline.cancel()

    def cancelled(self) -> bool:
        return self._pipeline.cancelled()

    def done(self) -> bool:
        return self._pipeline.done()

    def _outcomes(self, in_order: bool) -> Iterator[tuple[int, Any]]:
        if self._kept_all:
            yield from enumerate(self._kept)
            return
        if in_order and self._reordered:
            raise RuntimeError("as_completed() has taken results out of order: go on with as_completed()")
        self._streamed, self._reordered = True, not in_order
        self._pipeline.bounded = True
        self._unread += enumerate(self._kept)
        self._kept = []
        while True:
            if self.cancelled():
                self._unread.clear()
            if not self._unread:
                if (chunk := self._fetch(in_order, None)) is None:
                    return
                self._unread += enumerate(chunk[1], chunk[0])
            yield self._unread.popleft()

    def _fetch(self, in_order: bool, deadline: float | None) -> tuple[int, list[Any]] | None:
        chunk = self._pipeline.next_chunk(self._fetched if in_order else None, deadline)
        if chunk is None:
            return None
        if any(issubclass(kind, Exception) for kind in set(map(type, chunk[1]))):
            for index, outcome in enumerate(chunk[1], chunk[0]):
                if isinstance(outcome, Exception):
                    outcome.add_note(f"raised by example {index}")
                    self._first_error = outcome if self._first_error is None else self._first_error
        self._fetched += len(chunk[1])
        return chunk
