"""The progress bar."""

import contextlib
import os
import sys
from typing import Any

_QUIET_SECONDS = 1.0


class ProgressBar:
    """With `wanted=None`, it shows on a terminal or in a notebook, once the job has taken a while."""

    def __init__(self, total: int | None, wanted: bool | None, done: int = 0) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar: Any = None
        if watched if wanted is None else wanted:
            from tqdm import tqdm  # as slow to import as a small job is to run

            delay = 0 if wanted else _QUIET_SECONDS
            size: Any = {"ncols": 79, "nrows": 24} if _has_no_size() else {"dynamic_ncols": True}
            # Jobs share one line: a notebook cannot move the cursor, and a terminal would keep stale bars.
            self._bar = tqdm(total=total, initial=done, unit=" examples", delay=delay, position=0, **size)

    def advance(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _has_no_size() -> bool:
    """Some terminals in containers say so, and tqdm would draw nothing there."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return 0 in os.get_terminal_size(sys.stderr.fileno())
    return False
