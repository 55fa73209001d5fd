"""A function that the server holds, called by name."""

import threading
import urllib.parse
from collections.abc import Sequence
from typing import Any

import numpy as np

from abreast.connection import Connection
from abreast.errors import exception_for
from abreast.targets import Target
from abreast.wire import parts as wire
from abreast.wire.arrays import as_ndarrays, as_tensors, is_array, is_tensor
from abreast.wire.nests import flatten
from abreast.wire.parts import Failure, Part, Rows


def route_to(name: str) -> str:
    return f"/v1/batches/{urllib.parse.quote(name, safe='')}"


class ServedFunction(Target):
    concurrency = 3

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._route = route_to(name)
        self._held_a_tensor = False

    def run(self, examples: Sequence[Any], stop: threading.Event) -> list[Any]:
        parts: list[Part]
        if is_array(examples):
            parts, order = [wire.pack_stacked(examples, len(examples))], None
        else:
            parts, order = wire.pack_sorted(examples)
        if not self._held_a_tensor and _holds_a_tensor(examples, order or range(len(examples)), parts):
            self._held_a_tensor = True
        replies = self._connection.run(self._route, parts, stop)
        outcomes = wire.unpack(replies, as_tensors if self._held_a_tensor else as_ndarrays)
        if Failure in map(type, replies):
            outcomes = [exception_for(each) if type(each) is Failure else each for each in outcomes]
        return outcomes if order is None else list(map(outcomes.__getitem__, np.argsort(order).tolist()))


def _holds_a_tensor(examples: Sequence[Any], order: Sequence[int], parts: list[Part]) -> bool:
    leaves: list[Any] = []
    start = 0
    for part in parts:
        if isinstance(part, Rows):
            flatten(examples[order[start]], leaves)
        start += part.count
    return any(map(is_tensor, leaves))
