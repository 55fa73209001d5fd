"""The progress bar."""

import sys
import time

_QUIET_SECONDS = 1.0


class ProgressBar:
    """With `wanted=None`, it shows on a terminal once the job has taken long enough to need one."""

    def __init__(self, total: int | None, wanted: bool | None) -> None:
        self._total, self._done = total, 0
        self._began = time.monotonic()
        self._wanted = (sys.stderr is not None and sys.stderr.isatty()) if wanted is None else wanted
        self._from = self._began + (_QUIET_SECONDS if wanted is None else 0)
        self._shown = False

    def advance(self, count: int) -> None:
        self._done += count
        if self._wanted and (now := time.monotonic()) >= self._from:
            bar = f"[{'#' * (30 * self._done // self._total):<30}] " if self._total else ""
            of_total = f"/{self._total:,}" if self._total else ""
            rate = self._done / max(now - self._began, 1e-6)
            print(f"\r{bar}{self._done:,}{of_total} examples, {rate:,.0f}/s ", end="", file=sys.stderr)
            self._shown = True

    def close(self) -> None:
        if self._shown:
            print(file=sys.stderr)
        self._wanted = self._shown = False
