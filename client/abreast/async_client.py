"""`Client` and `Job` for asyncio. Their own logic runs on threads, since capture and encoding block."""

import asyncio
import functools
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from abreast.client import RETRY_SECONDS, Client, Function, Handle
from abreast.jobs.job import Job

T = TypeVar("T")

_THREADS = 128  # calls in flight at once; each mostly waits on its socket
_threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="abreast-async")


def _off_loop(fn: Callable[..., T], *args: Any, **kwargs: Any) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_threads, functools.partial(fn, *args, **kwargs))


async def _stoppable(fn: Callable[..., T], *args: Any) -> T:
    """Cancelling the task ends the thread's retries too."""
    stop = threading.Event()
    try:
        return await _off_loop(fn, *args, stop)
    finally:
        stop.set()


def _from_loop(inputs: AsyncIterator[T], loop: asyncio.AbstractEventLoop) -> Iterator[T]:
    """For the job's thread to read."""
    end: Any = object()

    async def step() -> T:
        return await anext(inputs, end)

    while (example := asyncio.run_coroutine_threadsafe(step(), loop).result()) is not end:
        yield example


class AsyncJob:
    """Cancelling a task that waits on the job cancels the job."""

    def __init__(self, job: Job) -> None:
        self._job = job

    async def result(self, timeout: float | None = None, return_exceptions: bool = False) -> list[Any]:
        return await self._wait(self._job.result, timeout, return_exceptions)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._follow(iter(self._job))

    def as_completed(self, return_exceptions: bool = False) -> AsyncIterator[tuple[int, Any]]:
        return self._follow(self._job.as_completed(return_exceptions))

    def cancel(self) -> Awaitable[bool]:
        """Takes effect at once, awaited or not."""
        outcome: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        outcome.set_result(self._job.cancel())
        return outcome

    def cancelled(self) -> bool:
        return self._job.cancelled()

    def done(self) -> bool:
        return self._job.done()

    async def _follow(self, results: Iterator[T]) -> AsyncIterator[T]:
        end: Any = object()
        while True:
            result = next(results, end) if self._job._unread else await self._wait(next, results, end)
            if result is end:
                return
            yield result

    async def _wait(self, fn: Callable[..., T], *args: Any) -> T:
        try:
            return await _off_loop(fn, *args)
        except asyncio.CancelledError:
            self._job.cancel()
            raise


class AsyncClient:
    """`Client`, with each method awaited."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        device: Any = None,
        tier: str = "auto",
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self._client = Client(url, api_key=api_key, device=device, tier=tier, retry_seconds=retry_seconds)

    async def submit(self, fn: Function, inputs: Any, *, progress: bool | None = None) -> AsyncJob:
        """`inputs` may also be an async iterable."""
        if isinstance(inputs, AsyncIterable):
            inputs = _from_loop(aiter(inputs), asyncio.get_running_loop())
        return AsyncJob(await _off_loop(self._client.submit, fn, inputs, progress=progress))

    async def call(self, fn: Function, example: Any) -> Any:
        return await _stoppable(self._client._call, fn, example)

    async def register(self, fn: Callable[..., Any], example: Any) -> Handle:
        return await _stoppable(self._client._register, fn, example)

    async def close(self) -> None:
        self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
