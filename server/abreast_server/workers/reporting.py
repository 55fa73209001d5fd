"""Logs failed requests by their ids, at a bounded rate so that callers cannot fill a disk."""

import logging
import time
from collections.abc import Callable, Sequence

from abreast_server.scheduler import Ticket

log = logging.getLogger("abreast")

_BURST = 200
_PER_SECOND = 2


class Reporter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._allowance, self._last = float(_BURST), clock()
        self._left_out = 0

    def failed(self, function: str, tickets: Sequence[Ticket], causes: Sequence[str]) -> None:
        now = self._clock()
        self._allowance = min(self._allowance + (now - self._last) * _PER_SECOND, _BURST)
        self._last = now
        if self._allowance < 1:
            self._left_out += 1
            return
        self._allowance -= 1
        ids = ", ".join(f"{ticket.id:016x}" for ticket in tickets)
        note = f" ({self._left_out} earlier reports were left out)" if self._left_out else ""
        self._left_out = 0
        log.warning("%s failed in request %s%s:\n%s", function, ids, note, "\n".join(causes))
