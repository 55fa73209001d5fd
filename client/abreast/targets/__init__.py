"""What a job can run on: a plan in this process, a served function, or a program on a server."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol


class Target(Protocol):
    concurrency: int  # chunks to keep in flight

    def run(self, examples: Sequence[Any], stop: threading.Event) -> list[Any]:
        """Each example's result or exception. Raises what fails the whole job, and gives up on `stop`."""
