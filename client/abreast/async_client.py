"""`Client` and `Job` for asyncio. Their own logic runs on threads, since capture and encoding block."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, Self, TypeVar

from abreast.calls import result_of, threads
from abreast.client import RETRY_SECONDS, Client, Function, Handle
from abreast.jobs.inputs import Stream
from abreast.jobs.job import Job

T = TypeVar("T")

_LONGEST_TURN_SECONDS = 0.002  # of reading inputs that never await, before other tasks get the loop
_feeders: "set[asyncio.Task[None]]" = set()  # the loop keeps only weak references to its tasks


def _off_loop(fn: Callable[..., T], *args: Any, **kwargs: Any) -> "asyncio.Future[T]":
    def run() -> T:
        try:
            return fn(*args, **kwargs)
        except StopIteration as error:  # an asyncio future that is given one never finishes
            raise RuntimeError("the function raised StopIteration") from error

    return asyncio.get_running_loop().run_in_executor(threads, run)


async def _feed(inputs: AsyncIterable[Any], stream: Stream) -> None:
    turn_ends = 0.0
    try:
        async for example in inputs:
            if not (stream.give(example) or await _off_loop(stream.wait_for_room)):
                break
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _LONGEST_TURN_SECONDS
    except Exception as error:
        stream.close(error)
    except BaseException:
        stream.close(CancelledError("the task that read the inputs was cancelled"))
        raise
    stream.close()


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
        if not isinstance(inputs, AsyncIterable):
            return AsyncJob(await _off_loop(self._client.submit, fn, inputs, progress=progress))
        stream = Stream()
        job = await _off_loop(self._client._start, fn, stream, progress, False)
        _feeders.add(feeder := asyncio.create_task(_feed(inputs, stream)))
        feeder.add_done_callback(_feeders.discard)
        return AsyncJob(job)

    async def call(self, fn: Function, example: Any) -> Any:
        if callable(fn):
            return await self.call(await self._snapshot(fn, example), example)
        return result_of(await asyncio.wrap_future(self._client._calls_of(fn, example).start(example)))

    async def register(self, fn: Callable[..., Any], example: Any) -> Handle:
        handle = await self._snapshot(fn, example)
        await self.call(handle, example)
        return handle

    async def close(self) -> None:
        self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _snapshot(self, fn: Callable[..., Any], example: Any) -> Handle:
        return Handle(await _off_loop(self._client._calls_of, fn, example))
