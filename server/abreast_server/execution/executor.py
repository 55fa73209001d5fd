"""Turns a batch of request bodies into their replies."""

import gc
from collections import Counter
from typing import Protocol

from abreast.wire import parts as wire
from abreast.wire.parts import Failure, Part
from abreast_server.execution.codecs import CODECS, Limits
from abreast_server.execution.functions import ServedFunction
from abreast_server.execution.loading import choose_device, load_service
from abreast_server.execution.programs import NeedsBlobs, ProgramCache
from abreast_server.execution.schema import Schema
from abreast_server.replies import Refusal, Reply
from abreast_server.workers.messages import Assignment, Outcome, Work


class Runnable(Protocol):
    @property
    def schema(self) -> Schema | None: ...

    @property
    def tier(self) -> str | None: ...

    def run(self, parts: list[Part]) -> list[Part]:
        """One outcome for each example, in order. A Failure passes through."""


class Executor:
    def __init__(self, assignment: Assignment) -> None:
        device = choose_device(assignment)
        self._limits = Limits(assignment.request_examples)
        self._programs = ProgramCache(device, assignment.cache_bytes) if assignment.app is None else None
        declarations = load_service(assignment.app).declarations if assignment.app else {}
        self._served = {name: ServedFunction(name, each, device) for name, each in declarations.items()}
        self.functions = {name: function.describe() for name, function in self._served.items()}
        gc.freeze()  # or every full collection walks torch's and the model's objects, in mid-batch

    def run(self, work: Work, blobs: dict[str, bytearray]) -> Outcome:
        try:
            target = self._programs.load(work.target, blobs) if self._programs else self._served[work.target]
        except NeedsBlobs as needs:
            return Outcome([], needs=needs.digests)
        except Refusal as refusal:
            return Outcome([refusal.reply()] * len(work.bodies), errors={refusal.code: len(work.bodies)})
        return self._answer(target, work)

    def _answer(self, target: Runnable, work: Work) -> Outcome:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(work.codecs):
            places.setdefault(name, []).append(place)
        codecs = [CODECS[name](target.schema, self._limits) for name in places]
        decoded = [
            codec.decode([work.bodies[place] for place in own])
            for codec, own in zip(codecs, places.values(), strict=True)
        ]
        inputs = [part for parts in decoded for part in parts]
        outcomes = target.run(inputs)
        replies: dict[int, Reply] = {}
        pieces = wire.cut(outcomes, map(wire.total, decoded)) if len(codecs) > 1 else [outcomes]
        for codec, own, piece in zip(codecs, places.values(), pieces, strict=True):
            replies.update(zip(own, codec.encode(piece), strict=True))
        errors = [part.code for part in outcomes if type(part) is Failure]
        examples = wire.total(part for part in inputs if type(part) is not Failure)
        in_order = [replies[place] for place in range(len(replies))]
        return Outcome(in_order, examples, Counter(errors) if errors else {}, target.tier)
