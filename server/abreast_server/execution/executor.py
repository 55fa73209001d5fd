"""Turns a batch of request bodies into their replies, a slice at a time if it holds many examples."""

import gc
import math
import time
from collections import Counter
from collections.abc import Generator
from typing import Protocol

import torch

from abreast.wire import parts as wire
from abreast.wire.arrays import Array
from abreast.wire.parts import Failure, Part, Rows
from abreast_engine.planning.cpu.compiler import compiler
from abreast_server.execution.codecs import CODECS, Limits
from abreast_server.execution.failures import failure_of, take_traces
from abreast_server.execution.functions import ServedFunction
from abreast_server.execution.loading import choose_device, load_service
from abreast_server.execution.pacing import Pace
from abreast_server.execution.programs import NeedsBlobs, ProgramCache
from abreast_server.execution.schema import Schema
from abreast_server.replies import Refusal, Reply, error_reply
from abreast_server.workers.messages import Assignment, Hello, Outcome, Work

# An array with no elements takes no bytes to send, but a sum over its empty dim fills all the others.
MOST_EMPTY_EXTENT = 1 << 16
_PACES_KEPT = 1024
_LULL_SECONDS = 2

Slices = Generator[Outcome, None, None]


class Runnable(Protocol):
    @property
    def schema(self) -> Schema | None: ...

    @property
    def tier(self) -> str | None: ...

    def run(self, parts: list[Part]) -> list[Part]:
        """One outcome for each example, in order. A Failure passes through."""


class Executor:
    def __init__(self, assignment: Assignment) -> None:
        gpus = choose_device(assignment)
        device = "cuda" if gpus else "cpu"
        self._assignment = assignment
        self._limits = Limits(assignment.request_examples)
        self._programs = ProgramCache(device, assignment.program_bytes) if assignment.app is None else None
        declarations = load_service(assignment.app).declarations if assignment.app else {}
        self._served = {name: ServedFunction(name, each, device) for name, each in declarations.items()}
        self.hello = Hello({name: function.describe() for name, function in self._served.items()}, gpus=gpus)
        self._paces: dict[str, Pace] = {}
        self._paused: dict[int, Slices] = {}
        gc.freeze()  # or every full collection walks torch's and the model's objects, in mid-batch

    def run(self, work: Work) -> Outcome:
        """Raises if the worker is unfit to go on."""
        compiler().held_until = time.monotonic() + _LULL_SECONDS  # even at low priority it slows requests
        slices = self._paused.pop(work.id, None) or self._answer(work)
        if work.abandoned:
            return Outcome([])
        outcome = next(slices)
        if outcome.progress is not None:
            self._paused[work.id] = slices
        outcome.traces = take_traces()
        if outcome.errors and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # after a device-side assert this raises, as every later call would
        return outcome

    def _answer(self, work: Work) -> Slices:
        try:
            programs = self._programs
            target = programs.load(work.target, work.blobs) if programs else self._served[work.target]
        except NeedsBlobs as needs:
            yield Outcome([], needs=needs.digests)
        except Refusal as refusal:
            yield Outcome([refusal.reply()] * len(work.bodies), errors={refusal.code: len(work.bodies)})
        else:
            yield from self._contained(target, work)

    def _contained(self, target: Runnable, work: Work) -> Slices:
        """If a codec fails as a whole, as for lack of memory, each request runs alone."""
        try:
            yield from self._in_slices(target, work)
            return
        except Exception as error:
            failure = failure_of(error)
        if len(work.bodies) == 1:
            yield Outcome([error_reply(failure.code, failure.message)], errors={failure.code: 1})
            return
        replies: list[Reply] = []
        errors: Counter[str] = Counter()
        for codec, body in zip(work.codecs, work.bodies, strict=True):
            for outcome in self._contained(target, Work(work.id, work.target, [codec], [body])):
                if outcome.progress is not None:
                    yield outcome
                else:
                    replies += outcome.replies
                    errors.update(outcome.errors)
        yield Outcome(replies, errors=errors)

    def _in_slices(self, target: Runnable, work: Work) -> Slices:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(work.codecs):
            places.setdefault(name, []).append(place)
        codecs = [CODECS[name](target.schema, self._limits) for name in places]
        decoded = [
            codec.decode([work.bodies[place] for place in own])
            for codec, own in zip(codecs, places.values(), strict=True)
        ]
        left = [part for parts in decoded for each in parts for part in _bounded(each)]
        count, done, pace = wire.total(left), 0, self._pace(work.target)
        outcomes: list[Part] = []
        if work.suspect and count > 1:
            yield Outcome([], progress=0)
        while True:
            if work.culprits is not None:
                size = min(count - done, 1)
            else:
                size = count if count == len(work.bodies) else pace.next_slice(count - done)
            inputs, left = (left, []) if done + size == count else wire.cut(left, [size, count - done - size])
            if work.culprits and done in work.culprits:
                inputs = [Failure(*work.culprits[done])]
            examples = wire.total(part for part in inputs if type(part) is not Failure)
            if (threads := pace.threads_for(examples)) != torch.get_num_threads():
                torch.set_num_threads(threads)
            began = time.perf_counter()
            ran = target.run(inputs)
            pace.record(examples, threads, time.perf_counter() - began)
            outcomes += ran
            errors = [part.code for part in ran if type(part) is Failure]
            outcome = Outcome([], examples, Counter(errors) if errors else {}, target.tier)
            if (done := done + size) == count:
                break
            outcome.progress = done
            yield outcome
        replies: dict[int, Reply] = {}
        pieces = wire.cut(outcomes, map(wire.total, decoded)) if len(codecs) > 1 else [outcomes]
        for codec, own, piece in zip(codecs, places.values(), pieces, strict=True):
            replies.update(zip(own, codec.encode(piece), strict=True))
        most = self._assignment.reply_bytes
        outcome.replies = [
            reply
            if len((reply := replies[place]).body) <= most
            else error_reply("too_large", f"the reply passes the limit of {most} bytes")
            for place in range(len(replies))
        ]
        yield outcome

    def _pace(self, target: str) -> Pace:
        if target not in self._paces:
            if len(self._paces) >= _PACES_KEPT:
                self._paces.clear()
            self._paces[target] = Pace(self._assignment.threads)
        return self._paces[target]


def _bounded(part: Part) -> list[Part]:
    if isinstance(part, Rows):
        for column in part.columns:
            shape = column.shape[1:] if isinstance(column, Array) else ()
            if 0 in shape and math.prod(filter(None, shape)) > MOST_EMPTY_EXTENT:
                message = f"the other dims of an empty array multiply to more than {MOST_EMPTY_EXTENT}"
                return [Failure("bad_input", message, "ValueError")] * part.count
    return [part]
