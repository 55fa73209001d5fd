"""`Client`, and `submit` on top of it."""

import os
from collections.abc import Callable
from typing import Any, Self

from abreast.calls import Calls, result_of
from abreast.jobs.inputs import Source, source_of
from abreast.jobs.job import Job
from abreast.jobs.progress import ProgressBar
from abreast.targets import Target
from abreast.targets.named import ServedFunction
from abreast.wire.nests import holds_a_tensor

RETRY_SECONDS = 300.0


class Handle:
    """A snapshot of a function, captured and uploaded once by `Client.register`."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls


Function = Callable[..., Any] | str | Handle


class Client:
    """Talks to the server at `url`, else $ABREAST_URL; with neither, runs callables in this process.

    `device` and `tier` apply in this process: a server has its own. Once the server has answered,
    a lost connection or an overload is retried for `retry_seconds`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        device: Any = None,
        tier: str = "auto",
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        url = url or os.environ.get("ABREAST_URL")
        api_key = api_key or os.environ.get("ABREAST_API_KEY")
        self._connection = None
        if url:
            from abreast.connection import Connection  # httpx would add a third to `import abreast`

            self._connection = Connection(url, api_key, retry_seconds)
        self._device, self._tier = device, tier
        self._closed = False
        self._named_calls: dict[tuple[str, bool], Calls] = {}  # and by whether results are tensors

    def submit(self, fn: Function, inputs: Any, *, progress: bool | None = None) -> Job:
        """Starts running `fn` on each example of `inputs`."""
        listed = isinstance(fn, str) and isinstance(inputs, list | tuple)
        tensors = listed and holds_a_tensor(inputs, at_a_glance=True)
        return self._start(fn, source_of(inputs), progress, tensors)

    def call(self, fn: Function, example: Any) -> Any:
        """Runs one example, and returns its result or raises its error."""
        return result_of(self._calls_of(fn, example).run(example))

    def register(self, fn: Callable[..., Any], example: Any) -> Handle:
        """Takes a snapshot of `fn` and runs it on `example`, so that later jobs start at once."""
        handle = Handle(self._calls_of(fn, example))
        self.call(handle, example)
        return handle

    def close(self) -> None:
        """Jobs that have started go on, and the connection closes after the last."""
        self._connection, self._closed = None, True
        self._named_calls.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, fn: Function, source: Source, progress: bool | None, tensors: bool) -> Job:
        try:
            return Job(self._target(fn, tensors), source, ProgressBar(source.total, progress))
        except BaseException:
            source.close()
            raise

    def _calls_of(self, fn: Function, example: Any) -> Calls:
        if isinstance(fn, Handle):
            return fn._calls
        if not isinstance(fn, str):
            return Calls(self._target(fn, False))
        key = fn, holds_a_tensor([example])
        return self._named_calls.get(key) or self._named_calls.setdefault(key, Calls(self._target(*key)))

    def _target(self, fn: Function, tensors: bool) -> Target:
        if isinstance(fn, Handle):
            return fn._calls.target
        if self._closed:
            raise RuntimeError("this client is closed")
        if isinstance(fn, str):
            if self._connection is None:
                raise ValueError(f"{fn!r} names a served function: pass the server's url, or set ABREAST_URL")
            return ServedFunction(self._connection, fn, tensors)
        if not callable(fn):
            raise TypeError(f"fn must be a callable, a name or a handle, but it is a {type(fn).__name__}")
        # These two import torch.
        if self._connection is None:
            from abreast.targets.local import LocalPlan

            return LocalPlan(fn, self._device, self._tier)
        from abreast.targets.program import RemoteProgram

        return RemoteProgram(self._connection, fn)


def submit(
    fn: Function,
    inputs: Any,
    url: str | None = None,
    *,
    api_key: str | None = None,
    device: Any = None,
    tier: str = "auto",
    progress: bool | None = None,
) -> Job:
    """Starts running `fn` on each example of `inputs`: at `url`, else $ABREAST_URL, else in this process.

    `fn` is a callable written for one example, or the name of a served function. `inputs` is any
    iterable of examples, or a tensor or array whose first dim counts them.
    """
    with Client(url, api_key=api_key, device=device, tier=tier) as client:
        return client.submit(fn, inputs, progress=progress)
