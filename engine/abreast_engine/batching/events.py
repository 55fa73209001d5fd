"""A record of what kept vmap from running as one batch."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from abreast_engine.errors import user_line

Kind = Literal["loop", "split", "alone"]


@dataclass(frozen=True, slots=True)
class Event:
    kind: Kind  # an op ran once per example; examples disagreed; the whole function ran once per example
    cause: str  # the op, or the Python operation
    line: str


WATCHERS: ContextVar[tuple[list[Event], ...]] = ContextVar("watchers", default=())


@contextlib.contextmanager
def watch() -> Iterator[list[Event]]:
    """Collects the events of every vmap call that this thread makes in the block."""
    events: list[Event] = []
    token = WATCHERS.set((*WATCHERS.get(), events))
    try:
        yield events
    finally:
        WATCHERS.reset(token)


def report(watchers: tuple[list[Event], ...], kind: Kind, cause: object, line: str = "") -> None:
    for events in watchers:
        events.append(Event(kind, str(cause), line or user_line()))
