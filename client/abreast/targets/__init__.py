"""What a job can run on: a plan in this process, a served function, or a program on a server."""

import threading
from typing import Any, Protocol


class Target(Protocol):
    concurrency: int  # chunks to keep in flight

    def chunk_size(self, budgeted: int) -> int:
        """How many examples to take next, given how many the time budget allows."""
        return budgeted

    def run(self, examples: Any, stop: threading.Event) -> list[Any]:
        """Each result or exception, for a chunk from the source. Raises what fails the whole job."""
