"""Captures the path that one example takes through a function, and checks it against a direct call."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast_engine.errors import CaptureError, first_line, user_line
from abreast_engine.programs import nests
from abreast_engine.programs.agreement import agree, precision_of
from abreast_engine.programs.codegen import compile_graph
from abreast_engine.programs.deciding import Bounds, DecidingRecorder, Source, TooIntricate
from abreast_engine.programs.graph import Graph, expect, shapes_of
from abreast_engine.programs.program import Program, program_of
from abreast_engine.programs.purity import Trial
from abreast_engine.programs.routes import Route
from abreast_engine.programs.sizes import is_sensitive_to_rounding
from abreast_engine.programs.snapshot import Snapshot
from abreast_engine.programs.standins import StandIns
from abreast_engine.programs.state import State
from abreast_engine.torch_private.tracing import replaying, tracing_with


@dataclass(frozen=True)
class Call:
    """One example, split into what selects a program and what the program takes."""

    outline: nests.Outline
    tensors: list[Tensor]

    def arguments(self) -> tuple[Any, ...]:
        """A copy that the function may change."""
        tensors = [x.detach().clone(memory_format=torch.contiguous_format) for x in self.tensors]
        kinds = nests.leaf_kinds(self.outline)
        arguments: tuple[Any, ...] = nests.rebuild(self.outline, map(nests.from_tensor, tensors, kinds))
        return arguments


@dataclass(eq=False)
class Path:
    """One way through a function. Its program's outputs are the result's leaves, then changed inputs."""

    program: Program
    weights: dict[str, Tensor]
    signature: Graph  # the inputs and their guards, without steps
    outline: nests.Outline  # of the result
    kinds: list[type]
    devices: list[torch.device]  # of the result's leaves
    written: list[int]  # the inputs that the function changes
    device: torch.device  # where the function computes
    has_conditions: bool
    input_devices: list[torch.device]

    def is_for_devices_of(self, tensors: Sequence[Tensor]) -> bool:
        return [x.device for x in tensors] == self.input_devices

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        dtypes = [value.dtype for value in self.signature.inputs]
        return dtypes == [x.dtype for x in tensors] and self.signature.bind(shapes_of(tensors)) is not None


def capture(snapshot: Snapshot, state: State, call: Call, trial: Trial, bounds: Bounds) -> Path:
    """Tries for the most general program first: any sizes, and Python numbers as inputs."""
    if trial.uses_higher_order_ops:
        raise CaptureError("it uses a higher-order op such as torch.cond; write a plain `if` or `while`")
    expected = Expected.of(trial)
    problem, too_intricate = "", False
    for symbolic, lazy_numbers in ((True, True), (True, False), (False, True), (False, False)):
        if symbolic and too_intricate:
            continue
        own_bounds = bounds if symbolic else bounds._replace(intricacy=math.inf)
        recorder = DecidingRecorder(device_of(call.tensors), snapshot.frozen, own_bounds)
        try:
            graph, outline, written = _trace(snapshot.fn, recorder, call, trial, symbolic, lazy_numbers)
            return _checked_path(graph, outline, written, call, expected)
        except _Retry as retry:
            problem = str(retry)
        except TooIntricate:
            too_intricate = True
        finally:
            state.check(lambda _, new: recorder.is_constant(new))  # noqa: B023
    raise CaptureError(problem)


class _Retry(Exception):
    """A less general trace may not have this problem."""


@dataclass(frozen=True)
class Expected:
    outline: nests.Outline
    results: list[Tensor]
    arguments: list[Tensor]  # after the call

    @classmethod
    def of(cls, trial: Trial) -> "Expected":
        results: list[Any] = []
        arguments: list[Any] = []
        nests.flatten(trial.arguments, arguments)
        try:
            outline = nests.flatten(trial.result, results, StandIns.claim)
            return cls(outline, list(map(nests.as_tensor, results)), list(map(nests.as_tensor, arguments)))
        except (nests.Opaque, RecursionError) as error:
            raise CaptureError(f"it returns {error}") from None


def _trace(
    fn: Callable[..., Any],
    recorder: DecidingRecorder,
    call: Call,
    trial: Trial,
    symbolic: bool,
    lazy_numbers: bool,
) -> tuple[Graph, nests.Outline, list[int]]:
    kinds = nests.leaf_kinds(call.outline)
    stand_ins = StandIns(lazy_numbers=lazy_numbers)
    recorder.tensor_at = stand_ins.tensor_at
    sources = [Source.NUMBER if kind in nests.NUMBER_DTYPES else Source.TENSOR for kind in kinds]
    inputs = [
        recorder.input_like(x.detach(), source, symbolic)
        for x, source in zip(call.tensors, sources, strict=True)
    ]
    autograd = contextlib.nullcontext() if trial.uses_autograd else replaying()
    results: list[Any] = []
    try:
        with tracing_with(recorder), torch.set_grad_enabled(trial.uses_autograd), autograd:
            arguments = nests.rebuild(call.outline, map(stand_ins.for_leaf, inputs, kinds))
            with stand_ins, Route() as route:
                result = fn(*arguments)
            outline = nests.flatten(result, results, StandIns.claim)
            outputs = list(map(nests.as_tensor, results))
        written = [position for position, x in enumerate(inputs) if recorder.memory.was_written(x)]
        graph = recorder.graph(outputs + [inputs[position] for position in written])
    except Exception as error:
        raise next(iter(stand_ins.refusals + recorder.refusals), _Retry(_describe(error))) from None
    for refusal in recorder.refusals:
        raise refusal
    stand_ins.check(trial.uses_numpy)
    if route.digest != trial.route:
        raise _Retry(
            f"the function at {route.start} goes another way when it is traced, "
            "as when it catches an op's error or asks for a value's type"
        )
    terms = [*graph.guards, *(item for step in graph.steps for item in step.arguments)]
    if route.rearranges_floats and any(map(is_sensitive_to_rounding, terms)):
        raise _Retry("it rounds a float that it computes from a size")
    return graph, outline, written


def _describe(error: Exception) -> str:
    if isinstance(error, CaptureError):
        return str(error)
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return f"tracing it failed at {user_line(trace and trace.tb_frame)} ({first_line(error)})"


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))


def _checked_path(
    graph: Graph, outline: nests.Outline, written: list[int], call: Call, expected: Expected
) -> Path:
    program, weights = program_of(graph)
    device = device_of([*call.tensors, *weights.values()])
    replay = program.graph(weights, device)
    sizes = replay.bind(shapes_of(call.tensors))
    try:
        with replaying():
            outputs = compile_graph(replay, device)(sizes, *[x.to(device) for x in call.tensors])
    except Exception as error:
        raise _Retry(f"its program failed ({first_line(error)})") from None
    if sizes is None or outputs is None or outline != expected.outline:
        raise _Retry("its program takes another path than a direct call")
    count = len(expected.results)
    arguments = list(call.tensors)
    for position, changed in zip(written, outputs[count:], strict=True):
        arguments[position] = changed
    if not agree(outputs[:count] + arguments, expected.results + expected.arguments, precision_of(graph)):
        raise _Retry("its program gives another result than a direct call")
    return Path(
        program,
        weights,
        Graph(replay.inputs, [], [], replay.guards),
        outline,
        nests.leaf_kinds(outline),
        [x.device for x in expected.results],
        written,
        device,
        any(step.op is expect for step in graph.steps),
        [x.device for x in call.tensors],
    )
