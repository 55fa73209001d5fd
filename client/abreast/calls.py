"""Single calls of one function. Those that must wait for a turn travel together."""

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from abreast.budget import Budget
from abreast.errors import AbreastError
from abreast.jobs.inputs import CHUNK_BYTES, fitted
from abreast.jobs.pipeline import FIRST_CHUNK, LARGEST_CHUNK
from abreast.targets import Target

_TURNS = 8  # requests in flight at once

threads = ThreadPoolExecutor(1024, thread_name_prefix="abreast-call")  # each mostly waits on its socket


class Calls:
    """The methods give an example's outcome, which is its result or its exception."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Any, Future[Any]]] = deque()
        self._free_turns = _TURNS
        self._budget = Budget(FIRST_CHUNK, LARGEST_CHUNK)

    def run(self, example: Any) -> Any:
        """On this thread if a turn is free, which is quicker."""
        if not self._take_a_turn():
            future = self.start(example)
            try:
                return future.result()
            finally:
                future.cancel()
        try:
            return self.target.run([example], threading.Event())[0]
        finally:
            with self._lock:
                self._free_turns += 1
            self._wake()

    def start(self, example: Any) -> "Future[Any]":
        """Cancelling the future withdraws the call."""
        future: Future[Any] = Future()
        self._waiting.append((example, future))
        self._wake()
        return future

    def _take_a_turn(self) -> bool:
        with self._lock:
            free = self._free_turns > 0
            self._free_turns -= free
            return free

    def _wake(self) -> None:
        if self._waiting and self._take_a_turn():
            threads.submit(self._use_a_turn)

    def _use_a_turn(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._free_turns += 1
                    return
                calls = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._budget.size))]
                count = len(fitted([example for example, _ in calls], CHUNK_BYTES))
                self._waiting.extendleft(reversed(calls[count:]))
            if wanted := [call for call in calls[:count] if not call[1].cancelled()]:
                began = time.monotonic()
                self._answer(*zip(*wanted, strict=True))
                self._budget.record(len(wanted), time.monotonic() - began)

    def _answer(self, examples: tuple[Any, ...], futures: "tuple[Future[Any], ...]") -> None:
        stop, left = threading.Event(), set(futures)

        def leave(future: "Future[Any]") -> None:
            left.discard(future)
            if not left:
                stop.set()

        for future in futures:
            future.add_done_callback(leave)
        try:
            outcomes = self.target.run(examples, stop)
        except BaseException as error:
            if len(examples) > 1 and not (isinstance(error, AbreastError) or stop.is_set()):
                # It may be one example's own, as a failed capture is.
                for example, future in zip(examples, futures, strict=True):
                    self._answer((example,), (future,))
                return
            outcomes = [error] * len(examples)
        for future, outcome in zip(futures, outcomes, strict=False):  # a stopped run may give none
            if future.set_running_or_notify_cancel():
                future.set_result(outcome)


def result_of(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
