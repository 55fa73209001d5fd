"""Submitted programs: admitted, given their weights, and kept while there is room."""

import gc
import itertools
import mmap
import os
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from abreast.wire import parts as wire
from abreast.wire.arrays import Array
from abreast.wire.nests import Node
from abreast.wire.parts import Failure, Part, Rows
from abreast_engine.errors import GuardMiss
from abreast_engine.planning.blocks import Block
from abreast_engine.planning.runner import Runner
from abreast_engine.programs.admission import MAX_BYTES, load_program
from abreast_server.execution.failures import failure_of, public_text
from abreast_server.execution.fields import BadInput
from abreast_server.replies import Refusal

_PROGRAMS_KEPT = 256
_SMALLEST_MAPPED = 1 << 20


class NeedsBlobs(Exception):
    def __init__(self, digests: list[str]) -> None:
        self.digests = digests


class SubmittedProgram:
    """Its examples and results are flat tuples of tensors."""

    schema = None
    tier = None

    def __init__(self, runner: Runner, weights: dict[str, torch.Tensor]) -> None:
        self._runner = runner
        self.weights = weights

    def run(self, parts: list[Part]) -> list[Part]:
        placed: dict[int, Part] = {}  # by first row
        alike: dict[Any, list[tuple[range, Rows]]] = {}
        for start, part in zip(
            itertools.accumulate((p.count for p in parts), initial=0), parts, strict=False
        ):
            rows = range(start, start + part.count)
            if isinstance(part, Failure):
                placed[start] = part
            elif (form := _form(part)) is None:
                refusal = failure_of(BadInput("a program's example must be a tuple of arrays"))
                placed |= dict.fromkeys(rows, refusal)
            else:
                alike.setdefault(form, []).append((rows, part))
        outcomes = self._runner.run(list(map(_block, alike.values())))
        for block in outcomes.done:
            results = wire.pack_stacked(tuple(block.tensors), len(block))
            edges = [0, *(np.flatnonzero(np.diff(block.rows) != 1) + 1).tolist(), len(block)]
            placed |= {
                int(block.rows[start]): results[start:stop] for start, stop in itertools.pairwise(edges)
            }
        for block in outcomes.missed:
            placed |= dict.fromkeys(block.rows.tolist(), failure_of(GuardMiss()))
        placed |= {row: failure_of(error) for row, error in outcomes.failed.items()}
        return [placed[row] for row in sorted(placed)]


class ProgramCache:
    def __init__(self, device: str, memory_bytes: int) -> None:
        self._device = device
        self._most_bytes = memory_bytes // 4  # of weights, which the engine may copy into faster layouts
        self._programs: OrderedDict[str, SubmittedProgram] = OrderedDict()

    def load(self, digest: str, files: dict[str, str]) -> SubmittedProgram:
        if digest not in self._programs:
            try:
                self._programs[digest] = self._build(digest, files)
            except NeedsBlobs:
                raise
            except FileNotFoundError as error:  # the store has dropped it since
                raise NeedsBlobs([os.path.basename(error.filename)]) from None
            except Exception as error:
                raise Refusal("bad_program", f"the program is refused: {public_text(error)}") from None
        self._programs.move_to_end(digest)
        return self._programs[digest]

    def _build(self, digest: str, files: dict[str, str]) -> SubmittedProgram:
        if digest not in files:
            raise NeedsBlobs([digest])
        with open(files[digest], "rb") as file:
            program = load_program(file.read(MAX_BYTES + 1))
        held = self._weights()
        if lacking := {each.digest for each in program.weights} - held.keys() - files.keys():
            raise NeedsBlobs(sorted(lacking))
        weights = {each.digest: held[each.digest] for each in program.weights if each.digest in held}
        del held
        new = {each.digest: each for each in program.weights if each.digest not in weights}
        self._make_room(sum(os.path.getsize(files[each]) for each in new))
        weights |= {digest: weight.tensor(_mapped(files[digest])) for digest, weight in new.items()}
        return SubmittedProgram(Runner(program, weights, device=self._device), weights)

    def _weights(self) -> dict[str, torch.Tensor]:
        return {digest: tensor for each in self._programs.values() for digest, tensor in each.weights.items()}

    def _make_room(self, size: int) -> None:
        while len(self._programs) >= _PROGRAMS_KEPT:
            self._programs.popitem(last=False)
        while self._programs and size + sum(x.nbytes for x in self._weights().values()) > self._most_bytes:
            self._programs.popitem(last=False)
            gc.collect()  # its graphs hold cycles


def _mapped(path: str) -> mmap.mmap | bytearray:
    """Workers share the pages of a large file, which a write never reaches. A map holds a descriptor."""
    with open(path, "rb") as file:
        if os.path.getsize(path) < _SMALLEST_MAPPED:
            return bytearray(file.read())
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _form(rows: Rows) -> Any:
    """Equal for rows that can be stacked together. None unless each is a tuple of arrays."""
    arrays = [column for column in rows.columns if isinstance(column, Array)]
    if rows.layout != Node("tuple", [None] * len(arrays)):
        return None
    return tuple((array.dtype, array.shape[1:]) for array in arrays)


def _block(runs: list[tuple[range, Rows]]) -> Block:
    (joined,) = wire.merge(part for _, part in runs)
    assert isinstance(joined, Rows)
    rows = np.concatenate([np.arange(each.start, each.stop) for each, _ in runs])
    return Block(rows, [column.tensor() for column in joined.columns if isinstance(column, Array)])
