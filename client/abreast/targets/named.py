"""A function that the server holds, called by name."""

import threading
import urllib.parse
from collections.abc import Sequence
from typing import Any

from abreast.connection import Connection
from abreast.errors import exception_for
from abreast.jobs.inputs import pack_examples
from abreast.wire import parts as wire
from abreast.wire.arrays import as_ndarrays, as_tensors, is_tensor
from abreast.wire.nests import flatten
from abreast.wire.parts import Failure, Part, Rows


class ServedFunction:
    concurrency = 3

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._path = f"/v1/batches/{urllib.parse.quote(name, safe='')}"
        self._held_a_tensor = False

    def run(self, examples: Sequence[Any], stop: threading.Event) -> list[Any]:
        parts = pack_examples(examples)
        self._held_a_tensor = self._held_a_tensor or _holds_a_tensor(examples, parts)
        split = as_tensors if self._held_a_tensor else as_ndarrays
        outcomes = wire.unpack(self._connection.run(self._path, parts, stop), split)
        return [exception_for(each) if type(each) is Failure else each for each in outcomes]


def _holds_a_tensor(examples: Sequence[Any], parts: list[Part]) -> bool:
    leaves: list[Any] = []
    start = 0
    for part in parts:
        if isinstance(part, Rows):
            flatten(examples[start], leaves)
        start += part.count
    return any(map(is_tensor, leaves))
