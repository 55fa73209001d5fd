"""A snapshot of a function, and the paths through it that examples have taken so far."""

import contextvars
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from abreast_engine.errors import CaptureError, ChangedStateError
from abreast_engine.programs import nests
from abreast_engine.programs.capture import Call, Path, capture
from abreast_engine.programs.deciding import Bounds
from abreast_engine.programs.purity import Trial, Watch
from abreast_engine.programs.snapshot import Snapshot

Result = TypeVar("Result")

MAX_PATHS = 64
MAX_REPEATS = 64  # of one decision within a path
# Fixed sizes are quick to capture, so intricate ones are followed only once they have proved to vary.
_FIRST_INTRICACY, _PATIENT_INTRICACY = 24, 40
_PATHS_BEFORE_PATIENCE = 2
REMEDY = "Serve it by name instead (see Service.function), or run it without a URL"


def split(example: Any) -> Call:
    leaves: list[Any] = []
    try:
        outline = nests.flatten(nests.arguments_of(example), leaves)
        return Call(outline, [nests.as_tensor(leaf) for leaf in leaves])
    except (nests.Opaque, RecursionError) as error:
        raise CaptureError(f"an example holds {error}") from None


class Paths:
    def __init__(
        self, fn: Callable[..., Any], *, max_repeats: int = MAX_REPEATS, copy_tensors: bool = True
    ) -> None:
        self.snapshot = Snapshot(fn, copy_tensors=copy_tensors)
        self.watch = Watch(self.snapshot.fn)
        self.known: dict[nests.Outline, list[Path]] = {}
        self.captures = 0  # failed ones included
        self.seconds = 0.0  # spent on them
        self._max_repeats = max_repeats
        self._lock = threading.RLock()

    def route(self, example: Any, missed: Collection[Path] = ()) -> tuple[Path, list[torch.Tensor]]:
        """The example's path, captured if need be, and its program's inputs.

        Raises CaptureError if the function cannot run remotely, or else the function's own error.
        """
        try:
            call = split(example)
            with self._lock:
                for path in self.known.get(call.outline, ()):
                    if path not in missed and path.accepts(call.tensors):
                        return path, call.tensors
                trial = self.trial(call)
                if trial.error is None:
                    if self.captures >= MAX_PATHS:
                        raise CaptureError(f"its examples take more than {MAX_PATHS} paths through it")
                    return self.capture(call, trial), call.tensors
        except CaptureError as error:
            once = " If only its first call does that, call it once before you submit it."
            remedy = f"{REMEDY}.{once if isinstance(error, ChangedStateError) else ''}"
            raise type(error)(f"This function cannot be sent to a server: {error}. {remedy}") from None
        raise trial.error

    def trial(self, call: Call) -> Trial:
        """A watched direct call on a copy of the example. Raises ImpureError."""
        with self._lock:
            return _on_clean_thread(self.watch.trial, call.arguments)

    def capture(self, call: Call, trial: Trial) -> Path:
        with self._lock:
            start = time.perf_counter()
            varies = len(self.known.get(call.outline, ())) >= _PATHS_BEFORE_PATIENCE
            bounds = Bounds(self._max_repeats, _PATIENT_INTRICACY if varies else _FIRST_INTRICACY)
            try:
                path = _on_clean_thread(capture, self.snapshot, self.watch.state, call, trial, bounds)
            finally:
                self.captures += 1
                self.seconds += time.perf_counter() - start
            self.known.setdefault(call.outline, []).append(path)
            return path


def _on_clean_thread(work: Callable[..., Result], *args: Any) -> Result:
    """Away from the caller's grad mode, autocast, dispatch modes and profile hook, all kept per thread."""
    with ThreadPoolExecutor(1, "abreast-capture") as thread:
        return thread.submit(contextvars.copy_context().run, work, *args).result()
