"""What a job can run on: a plan in this process, a served function, or a program on a server."""

import threading
from typing import Any, Protocol

from abreast.jobs.inputs import CHUNK_BYTES


class Target(Protocol):
    concurrency: int  # chunks to keep in flight

    def chunk_size(self, budgeted: int) -> tuple[int, int]:
        """The most examples and bytes to take next, given how many examples the time budget allows."""
        return budgeted, CHUNK_BYTES

    def run(self, examples: Any, stop: threading.Event) -> list[Any]:
        """Each result or exception, for a chunk from the source. Raises what fails the whole job."""
