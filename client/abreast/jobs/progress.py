"""The progress bar."""

import sys
from typing import Any

_QUIET_SECONDS = 1.0


class ProgressBar:
    """With `wanted=None`, it shows on a terminal or in a notebook, once the job has taken a while."""

    def __init__(self, total: int | None, wanted: bool | None, done: int = 0) -> None:
        notebook = "ipykernel" in sys.modules
        watched = notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._bar: Any = None
        if watched if wanted is None else wanted:
            from tqdm import tqdm  # as slow to import as a small job is to run

            delay = 0 if wanted else _QUIET_SECONDS
            line = 0 if notebook else None  # a notebook cannot move the cursor up to another job's bar
            self._bar = tqdm(
                total=total, initial=done, unit=" examples", delay=delay, dynamic_ncols=True, position=line
            )

    def advance(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
