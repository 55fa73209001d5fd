"""Records code that asks for values: each answer comes from one real example, and is kept as a guard."""

import enum
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast_engine.batching.op_facts import tensors_in
from abreast_engine.errors import CaptureError, LoopError, user_line
from abreast_engine.programs.graph import Graph, Here, Step, Value, expect, map_leaves, size_of
from abreast_engine.programs.recording import Recorder
from abreast_engine.programs.sizes import Formula, Symbol, Term, symbols_in
from abreast_engine.torch_private.dispatch import READ_SCALAR, interception_off
from abreast_engine.torch_private.ops import Op
from abreast_engine.torch_private.tracing import SYMBOLIC, NeedsShape, hint, intricacy

aten = torch.ops.aten


class Source(enum.Flag):
    """What a value was computed from, besides constants."""

    NUMBER = enum.auto()  # a Python number or a size
    TENSOR = enum.auto()
    CHANCE = enum.auto()


class Bounds(NamedTuple):
    repeats: int  # of the decisions that one line takes, as a loop on data does
    intricacy: float  # of a size's formula. Not a time, so that every machine captures the same program


class TooIntricate(CaptureError):
    """Tracing on would take minutes, as for an image that is padded and cut into windows again and again."""


class DecidingRecorder(Recorder):
    def __init__(self, device: torch.device, frozen: Callable[[Tensor], Tensor], bounds: Bounds) -> None:
        super().__init__()
        self._device, self._frozen, self._bounds = device, frozen, bounds
        self._real: dict[Value, Tensor] = {}
        self._evaluated = 0  # steps
        self._sources: dict[Value, Source] = {}
        self._decisions: Counter[str] = Counter()
        self._late_guards: list[Term] = []
        self.refusals: list[CaptureError] = []
        self.tensor_at: Callable[[int], Tensor | None] = lambda _: None  # for the address of a stand-in array

    def input_like(self, real: Tensor, source: Source, symbolic: bool) -> Tensor:
        shape = [self.world.new_size(self.new_symbol(), size) if symbolic else size for size in real.shape]
        fake = self.new_input(shape, real.dtype, real.device)
        self._real[self.inputs[-1]], self._sources[self.inputs[-1]] = real.to(self._device), source
        return fake

    def is_constant(self, tensor: Tensor) -> bool:
        return not self._sources.get(self.value_of(self.memory.read(tensor)))

    def constant_for(self, tensor: Tensor) -> Tensor:
        with interception_off():
            return self._frozen(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if op is READ_SCALAR:
                return self._decide(self.memory.read(args[0]))
            if op is aten.lift_fresh.default and (known := self.tensor_at(args[0].data_ptr())) is not None:
                return known  # from `torch.from_numpy`
            return super().__torch_dispatch__(op, types, args, kwargs)
        except CaptureError as refusal:
            self.refusals.append(refusal)  # in case the function catches it
            raise

    def record(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return super().record(op, args, kwargs)
        except NeedsShape:
            return self._record_with_new_sizes(op, args, kwargs)

    def append(self, op: Op, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        if isinstance(out, Tensor) and out.is_meta:  # torch asking itself for a shape
            return
        if isinstance(out, Tensor) and intricacy(out.shape) > self._bounds.intricacy:
            raise TooIntricate(f"its sizes are too intricate to follow at {user_line()}")
        super().append(op, args, kwargs, out)
        step = self.steps[-1]
        source = Source.CHANCE if step.is_random else Source(0)
        for argument in step.arguments:
            if isinstance(argument, SYMBOLIC):
                source |= Source.NUMBER
            elif isinstance(argument, Value):
                source |= self._sources.get(argument, Source(0))
        self._sources.update(dict.fromkeys(step.outputs, source))

    def graph(self, outputs: Any) -> Graph:
        """A guard on a data-dependent size becomes a step, right after that size is known."""
        graph = super().graph(outputs)
        waiting, steps = [*graph.guards, *self._late_guards], []
        known = {symbol for value in graph.inputs for symbol in value.symbols}

        def ready() -> list[Term]:
            taken = [guard for guard in waiting if known.issuperset(symbols_in(guard))]
            waiting[:] = [guard for guard in waiting if guard not in taken]
            return taken

        graph.guards = ready()
        for step in graph.steps:
            steps.append(step)
            if isinstance(step.result, Symbol):
                known.add(step.result)
                steps += [Step(expect, (guard,), {}, None, step.line) for guard in ready()]
        graph.steps = steps
        return graph

    def _decide(self, tensor: Tensor) -> Any:
        source = self._sources.get(self.value_of(tensor), Source(0))
        answer = self._real_of(self.value_of(tensor)).item()
        if not source:
            return answer
        line = user_line()
        self._decisions[line] += 1
        if Source.CHANCE in source:  # an example that missed the guard would draw again, which is biased
            raise CaptureError(f"it branches on a random draw at {line}")
        if Source.TENSOR in source and isinstance(answer, float | complex):
            raise CaptureError(f"it turns a tensor into a Python float at {line}")
        if self._decisions[line] > self._bounds.repeats:
            raise LoopError(f"it loops on its data at {line}")
        self.steps.append(Step(expect, (self.value_of(self._equals(tensor, answer)),), {}, None, line))
        return answer

    def _equals(self, tensor: Tensor, answer: Any) -> Tensor:
        def call(op: Op, *args: Any) -> Any:
            return self.record(op, args, {})

        scalar = call(aten.reshape.default, tensor, [])
        if answer != answer:
            scalar, answer = call(aten.isnan.default, scalar), True
        elif isinstance(answer, float) and answer == 0:  # tells 0.0 from -0.0
            scalar, answer = call(aten.reciprocal.default, scalar), math.copysign(math.inf, answer)
        equal: Tensor = scalar if answer is True else call(aten.eq.Scalar, scalar, answer)
        return equal

    def _record_with_new_sizes(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an op whose output's shape depends on data: each size gets a symbol."""
        self.world.merges_symbols = False
        step = Step(op, args, kwargs, None).mapped(self.argument)
        for value in step.inputs:
            self._real_of(value)
            if Source.CHANCE in self._sources.get(value, Source(0)):
                raise CaptureError(f"a size depends on a random draw at {user_line()}")
        real = self._evaluate(step)
        named: list[tuple[Tensor, int, Symbol]] = []

        def fake_like(tensor: Tensor) -> Tensor:
            symbols = [self.new_symbol() for _ in tensor.shape]
            pairs = list(zip(symbols, tensor.shape, strict=True))
            self._late_guards += [Formula("eq", pair) for pair in pairs if pair[1] < 2]
            fake = self.world.tensor(
                [self.world.new_size(*pair) for pair in pairs], tensor.dtype, tensor.device
            )
            named.extend((fake, dim, symbol) for dim, symbol in enumerate(symbols))
            return fake

        out = map_leaves(fake_like, real)
        self.append(op, args, kwargs, out)
        for fake, dim, symbol in named:
            self.steps.append(Step(size_of, (self.value_of(fake), dim), {}, symbol, user_line()))
        return out

    def _real_of(self, value: Value) -> Tensor:
        for step in self.steps[self._evaluated :]:
            if isinstance(step.op, Op):
                self._real.update(zip(step.outputs, tensors_in(self._evaluate(step)), strict=True))
        self._evaluated = len(self.steps)
        real: Tensor = self._real_argument(value)
        return real

    def _evaluate(self, step: Step) -> Any:
        real = step.mapped(self._real_argument)
        with interception_off():
            return step.op(*real.args, **real.kwargs)

    def _real_argument(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self._real[item] if item.constant is None else item.constant.to(self._device)
        return self._device if item is Here else hint(item)
