"""A callable, captured here and run on a server as programs: one for each path that examples take."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abreast.connection import Connection
from abreast.errors import exception_for
from abreast.targets import Target
from abreast.targets.uploading import Delivery
from abreast.wire import parts as wire
from abreast.wire.arrays import Array
from abreast.wire.parts import Part, Rows
from abreast_engine.errors import CaptureError
from abreast_engine.planning import direct, stacking
from abreast_engine.planning.blocks import Block
from abreast_engine.planning.eager import Results
from abreast_engine.programs.capture import Path
from abreast_engine.programs.nests import Outline
from abreast_engine.programs.paths import Paths


@dataclass
class _Waiting:
    """Alike examples that have no outcome yet, and the digests of the programs whose guards they failed."""

    outline: Outline
    block: Block
    missed: frozenset[str] = frozenset()


@dataclass
class _Chunk:
    examples: stacking.Listed | stacking.Stacked
    results: list[Results] = field(default_factory=list)
    writes: list[tuple[list[int], Block]] = field(default_factory=list)
    outcomes: dict[int, Any] = field(default_factory=dict)
    direct: list[int] = field(default_factory=list)  # rows to call the function on, here


class RemoteProgram(Target):
    concurrency = 3

    def __init__(self, connection: Connection, fn: Callable[..., Any]) -> None:
        self._connection = connection
        self._paths = Paths(fn)
        self._deliveries: dict[Path, Delivery] = {}
        self._uploading = threading.Lock()  # one for all paths, which share their weights

    def run(self, examples: Any, stop: threading.Event) -> list[Any]:
        batch = stacking.gathered(examples)
        chunk = _Chunk(batch, outcomes={row: _unsendable() for row in batch.unstackable})
        waiting = [_Waiting(outline, block) for outline, blocks in batch.blocks.items() for block in blocks]
        while waiting:
            by_path: dict[Path, list[_Waiting]] = defaultdict(list)
            for each in waiting:
                if path := self._choose_path(each, chunk):
                    by_path[path].append(each)
            waiting = [left for path, sent in by_path.items() for left in self._try(path, sent, chunk, stop)]
        if chunk.writes and not direct.land_writes(chunk.writes, batch.size, batch.leaves):
            chunk = _Chunk(batch, direct=list(range(batch.size)))
        for row in sorted(chunk.direct):
            outcome = direct.call_directly(self._paths.snapshot.fn, batch.arguments(row), None, True)
            chunk.outcomes[row] = outcome.error if type(outcome) is direct.Failure else outcome
        return stacking.listed(chunk.results, chunk.outcomes, batch.size)

    def _choose_path(self, waiting: _Waiting, chunk: _Chunk) -> Path | None:
        """The block follows its first example; the guards will catch those that differ."""
        while len(waiting.block):
            row = int(waiting.block.rows[0])
            known = self._paths.known.get(waiting.outline, ())
            missed = [path for path in known if path.program.digest in waiting.missed]
            try:
                path, _ = self._paths.route(chunk.examples.arguments(row), missed)
            except CaptureError:
                raise
            except Exception as error:
                chunk.outcomes[row] = error
            else:
                if path.program.digest not in waiting.missed:
                    return path
                chunk.direct.append(row)  # a near-tie that rounds one way here and the other way there
            waiting.block = waiting.block[1:]
        return None

    def _try(
        self, path: Path, sent: list[_Waiting], chunk: _Chunk, stop: threading.Event
    ) -> Iterator[_Waiting]:
        """Records the outcomes, and gives the examples that take another path."""
        digest = path.program.digest
        delivery = Delivery(self._connection, digest, functools.partial(_blob, path), self._uploading)
        parts: list[Part] = [wire.pack_stacked(tuple(each.block.tensors), len(each.block)) for each in sent]
        replies = self._deliveries.setdefault(path, delivery).run(parts, stop)
        for each, piece in zip(sent, wire.cut(replies, [len(each.block) for each in sent]), strict=True):
            if missed := _record(path, each.block, piece, chunk):
                yield _Waiting(each.outline, each.block[np.array(missed)], each.missed | {digest})


def _record(path: Path, block: Block, replies: Sequence[Part], chunk: _Chunk) -> list[int]:
    """Returns the places in the block of the examples that failed a guard."""
    missed, place = [], 0
    alike: dict[Any, list[tuple[int, Rows]]] = defaultdict(list)
    for reply in replies:
        if isinstance(reply, Rows):
            alike[wire.forms_of(reply)].append((place, reply))
        elif reply.code == "guard_miss":
            missed.append(place)
        elif reply.code == "function_error":  # only the function itself knows its own error
            chunk.direct.append(int(block.rows[place]))
        else:
            chunk.outcomes[int(block.rows[place])] = exception_for(reply)
        place += reply.count
    for placed in alike.values():
        starts, counts = np.array([(start, run.count) for start, run in placed]).T
        own = block.rows[np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())]
        columns = wire.joined([run for _, run in placed]).columns
        outputs = [column.tensor() for column in columns if isinstance(column, Array)]
        leaves = [output.to(device) for output, device in zip(outputs, path.devices, strict=False)]
        chunk.results.append(Results(path.outline, Block(own, leaves)))
        if path.written:
            chunk.writes.append((path.written, Block(own, outputs[len(leaves) :])))
    return missed


def _unsendable() -> TypeError:
    return TypeError(
        "this example cannot be sent: use dense tensors, arrays, numbers, text, bytes and None, "
        "in tuples, lists and dicts"
    )


def _blob(path: Path, digest: str) -> bytes | memoryview:
    return path.program.to_bytes() if digest == path.program.digest else Array.of(path.weights[digest]).data
