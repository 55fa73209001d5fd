"""What is asked of a worker, and of whatever places workers, on this machine or on a cluster."""

from typing import Protocol

from abreast_server.workers.messages import AppSource, Hello, Outcome, Work

Address = str | list[int]  # an actor's name, or the descriptors of a channel


class WorkerLost(Exception):
    """The worker has died."""


class Line(Protocol):
    """A front's way to a worker. It takes one call at a time, from one front at a time."""

    cut_off: bool  # its machine does not answer, for which no example is to blame

    async def run(self, work: Work) -> Outcome: ...

    async def fetch(self, files: dict[str, str]) -> dict[str, str]:
        """Gets blobs, by digest, to where the worker can open them. Leaves out any that has been deleted."""

    def release(self) -> None:
        """Another front may make the next call."""

    def close(self) -> None: ...


class Worker(Protocol):
    @property
    def line(self) -> Line: ...

    @property
    def address(self) -> Address:
        """With which another process makes a line of its own."""

    async def start(self) -> Hello: ...

    async def ended(self) -> str:
        """Waits for the worker to die, and says how it did."""

    async def stop(self) -> None: ...


class Placement(Protocol):
    def count(self, hello: Hello | None) -> int:
        """How many workers a pool has, before and after one has said hello."""

    def worker(self, app: AppSource | None, index: int) -> Worker: ...
