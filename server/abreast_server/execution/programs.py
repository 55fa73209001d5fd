"""Submitted programs: admitted, given their weights, and kept while there is room."""

import itertools
from collections import OrderedDict
from typing import Any

import torch
from abreast_engine.planning.runner import Runner
from abreast_engine.programs.admission import load_program

from abreast.wire import parts as wire
from abreast.wire.arrays import Array
from abreast.wire.nests import Node
from abreast.wire.parts import Part, Rows
from abreast_engine.errors import GuardMiss
from abreast_server.execution.failures import failure_of, public_text
from abreast_server.execution.schema import BadInput
from abreast_server.execution.stacking import map_good, run_parts
from abreast_server.replies import Refusal

_PROGRAMS_KEPT = 256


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
        return run_parts(parts, self._run_stacked, self._run_each)

    def _run_stacked(self, rows: Rows) -> list[Part] | None:
        inputs = [column.tensor() for column in rows.columns if isinstance(column, Array)]
        if not inputs or rows.layout != Node("tuple", [None] * len(inputs)):
            return None
        outputs, ok = self._runner.stacked(inputs)
        results = wire.pack_stacked(tuple(outputs), rows.count)
        if ok is None:
            return [results]
        parts: list[Part] = []
        start, miss = 0, failure_of(GuardMiss())
        for passed, run in itertools.groupby(ok.tolist()):
            count = len(list(run))
            parts += [results[start : start + count]] if passed else [miss] * count
            start += count
        return parts

    def _run_each(self, examples: list[Any]) -> list[Any]:
        results = map_good(self._runner.map, list(map(_tensors_of, examples)))
        return [each if isinstance(each, Exception) else tuple(each) for each in results]


class ProgramCache:
    def __init__(self, device: str, most_bytes: int) -> None:
        self._device, self._most_bytes = device, most_bytes
        self._programs: OrderedDict[str, SubmittedProgram] = OrderedDict()

    def load(self, digest: str, blobs: dict[str, bytearray]) -> SubmittedProgram:
        if digest not in self._programs:
            if digest not in blobs:
                raise NeedsBlobs([digest])
            try:
                self._programs[digest] = self._build(bytes(blobs[digest]), blobs)
            except NeedsBlobs:
                raise
            except Exception as error:
                raise Refusal("bad_program", f"the program is refused: {public_text(error)}") from None
            while len(self._programs) > _PROGRAMS_KEPT or (len(self._programs) > 1 and self._too_full()):
                self._programs.popitem(last=False)
        self._programs.move_to_end(digest)
        return self._programs[digest]

    def _build(self, source: bytes, blobs: dict[str, bytearray]) -> SubmittedProgram:
        program = load_program(source)
        held = self._weights()
        held |= {
            each.digest: each.tensor(blobs[each.digest]) for each in program.weights if each.digest in blobs
        }
        if lacking := {each.digest for each in program.weights} - held.keys():
            raise NeedsBlobs(sorted(lacking))
        weights = {each.digest: held[each.digest] for each in program.weights}
        return SubmittedProgram(Runner(program, weights, device=self._device), weights)

    def _weights(self) -> dict[str, torch.Tensor]:
        return {digest: tensor for each in self._programs.values() for digest, tensor in each.weights.items()}

    def _too_full(self) -> bool:
        return sum(tensor.nbytes for tensor in self._weights().values()) > self._most_bytes


def _tensors_of(example: Any) -> list[torch.Tensor] | Exception:
    if type(example) is tuple and all(isinstance(leaf, torch.Tensor) for leaf in example):
        return list(example)
    return BadInput("a program's example must be a tuple of arrays")
