"""A per-example function as data: a graph in MessagePack, with its weights named by content."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch

from abreast_engine.errors import CaptureError, ProgramError
from abreast_engine.programs.graph import Graph, Here, Step, Value, expect, size_of
from abreast_engine.programs.sizes import Formula, Symbol
from abreast_engine.torch_private.tensors import raw_bytes

FORMAT = 1

_TORCH_KINDS = (torch.dtype, torch.layout, torch.memory_format)
NAMED: dict[str, Any] = {
    str(item).removeprefix("torch."): item for item in vars(torch).values() if isinstance(item, _TORCH_KINDS)
} | {"here": Here}
_NAMES = {item: name for name, item in NAMED.items()}
OWN_OPS = {"expect": expect, "size_of": size_of}


class _Part(msgspec.Struct, frozen=True, array_like=True, tag=str.lower):
    pass


class Ref(_Part, frozen=True):
    """Tensors are numbered as they appear: inputs, weights, then the results of steps."""

    index: int


class Named(_Part, frozen=True):
    name: str


class Complex(_Part, frozen=True):
    real: float
    imag: float


class Items(_Part, frozen=True):
    items: tuple["Argument", ...]


Argument = None | bool | int | float | str | Ref | Named | Complex | Items | Symbol | Formula


class Node(msgspec.Struct, frozen=True, array_like=True):
    op: str
    args: tuple[Argument, ...]
    kwargs: dict[str, Argument]
    result: Argument


class Input(msgspec.Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[Symbol | Formula | int, ...]


class Weight(msgspec.Struct, frozen=True, array_like=True):
    digest: str  # SHA-256 of the elements' bytes, in row-major order
    dtype: str
    shape: tuple[int, ...]

    def tensor(self, data: Any) -> torch.Tensor:
        """Views a buffer, or a tensor of any dtype and shape, as this weight."""
        dtype = NAMED[self.dtype]
        if isinstance(data, torch.Tensor) and (data.dtype, data.shape) == (dtype, self.shape):
            return data
        buffer = memoryview(raw_bytes(data) if isinstance(data, torch.Tensor) else data)
        if buffer.nbytes != math.prod(self.shape) * dtype.itemsize:
            raise ProgramError(f"{buffer.nbytes} bytes cannot be a {self.dtype} weight of shape {self.shape}")
        if not buffer.nbytes:
            return torch.empty(self.shape, dtype=dtype)
        return torch.frombuffer(bytearray(buffer) if buffer.readonly else buffer, dtype=dtype).view(
            self.shape
        )


class Contents(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    inputs: tuple[Input, ...]
    weights: tuple[Weight, ...]
    guards: tuple[Symbol | Formula | bool, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]


class Program:
    def __init__(self, contents: Contents, data: bytes, lines: Sequence[str] = ()) -> None:
        self.contents = contents
        self.weights = contents.weights
        self.digest = hashlib.sha256(data).hexdigest()
        self.lines = tuple(lines)  # the user's line behind each node; these stay in the capturing process
        self._data = data

    def to_bytes(self) -> bytes:
        return self._data

    def graph(self, weights: Mapping[str, torch.Tensor], device: torch.device) -> Graph:
        values = [Value(NAMED[spec.dtype], spec.shape) for spec in self.contents.inputs]
        inputs = list(values)
        values += [Value.of(spec.tensor(weights[spec.digest]).to(device)) for spec in self.weights]

        def decode(argument: Argument) -> Any:
            if isinstance(argument, Ref):
                if argument.index == len(values):
                    values.append(Value())
                return values[argument.index]
            if isinstance(argument, Items):
                return [decode(item) for item in argument.items]
            if isinstance(argument, Complex):
                return complex(argument.real, argument.imag)
            return NAMED[argument.name] if isinstance(argument, Named) else argument

        steps = []
        for node, line in zip(
            self.contents.nodes, self.lines or [""] * len(self.contents.nodes), strict=True
        ):
            args = tuple(map(decode, node.args))
            kwargs = {name: decode(argument) for name, argument in node.kwargs.items()}
            steps.append(Step(_op_named(node.op), args, kwargs, decode(node.result), line))
        return Graph(
            inputs, steps, [decode(ref) for ref in self.contents.outputs], list(self.contents.guards)
        )


def program_of(graph: Graph) -> tuple[Program, dict[str, torch.Tensor]]:
    """The program, and its weights by digest."""
    numbers = {value: number for number, value in enumerate(graph.inputs)}
    specs: dict[Weight, int] = {}
    weights = {}
    for value in graph.constants:
        assert value.constant is not None
        digest = hashlib.sha256(raw_bytes(value.constant)).hexdigest()
        weights[digest] = value.constant
        spec = Weight(digest, _NAMES[value.dtype], tuple(value.constant.shape))
        numbers[value] = len(graph.inputs) + specs.setdefault(spec, len(specs))
    results = (value for step in graph.steps for value in step.outputs)
    numbers |= {value: number for number, value in enumerate(results, len(graph.inputs) + len(specs))}

    def encode(item: Any) -> Any:
        if isinstance(item, Value):
            return Ref(numbers[item])
        if isinstance(item, list | tuple):
            return Items(tuple(map(encode, item)))
        if isinstance(item, complex):
            return Complex(item.real, item.imag)
        if item is None or isinstance(item, bool | int | float | str | Symbol | Formula):
            return item
        if item is Here or isinstance(item, _TORCH_KINDS):
            return Named(_NAMES[item])
        raise CaptureError(f"it passes a {type(item).__name__} to an op")

    contents = Contents(
        FORMAT,
        tuple(Input(_NAMES[value.dtype], value.shape) for value in graph.inputs),
        tuple(specs),
        tuple(sorted(map(encode, graph.guards), key=repr)),
        tuple(
            Node(
                step.op.__name__ if step.op in OWN_OPS.values() else str(step.op),
                tuple(map(encode, step.args)),
                {name: encode(argument) for name, argument in step.kwargs.items()},
                encode(step.result),
            )
            for step in graph.steps
        ),
        tuple(map(encode, graph.outputs)),
    )
    return Program(contents, msgspec.msgpack.encode(contents), [step.line for step in graph.steps]), weights


def _op_named(name: str) -> Any:
    if name in OWN_OPS:
        return OWN_OPS[name]
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
