"""A function that the server holds, called by name."""

import threading
import urllib.parse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from abreast.errors import exception_for
from abreast.targets import Target
from abreast.wire import parts as wire
from abreast.wire.arrays import as_ndarrays, as_tensors, collector_paused, is_array
from abreast.wire.nests import holds_a_tensor
from abreast.wire.parts import Failure, Part

if TYPE_CHECKING:
    from abreast.connection import Connection


def route_to(name: str) -> str:
    return f"/v1/batches/{urllib.parse.quote(name, safe='')}"


class ServedFunction(Target):
    """Results are tensors from the start if `tensors` says so, or else once an example has held one."""

    concurrency = 3

    def __init__(self, connection: "Connection", name: str, tensors: bool) -> None:
        self._connection = connection
        self._route = route_to(name)
        self._tensors = tensors

    def run(self, examples: Sequence[Any], stop: threading.Event) -> list[Any]:
        parts: list[Part]
        if is_array(examples):
            parts, order = [wire.pack_stacked(examples, len(examples))], None
        else:
            with collector_paused():
                parts, order = wire.pack_sorted(examples)
        if not self._tensors and holds_a_tensor(_one_of_each(parts, examples, order)):
            self._tensors = True
        replies = self._connection.run(self._route, parts, stop)
        with collector_paused():
            outcomes = wire.unpack(replies, as_tensors if self._tensors else as_ndarrays)
        if Failure in map(type, replies):
            outcomes = [exception_for(each) if type(each) is Failure else each for each in outcomes]
        return outcomes if order is None else list(map(outcomes.__getitem__, np.argsort(order).tolist()))


def _one_of_each(parts: list[Part], examples: Sequence[Any], order: list[int] | None) -> list[Any]:
    starts = np.cumsum([0, *(part.count for part in parts[:-1])])
    return [examples[order[start] if order else start] for start in starts.tolist()]
