"""A straight-line graph of ops on tensors: what capture records and planning rewrites."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from abreast_engine.batching.op_facts import facts_of
from abreast_engine.programs.sizes import Size, Symbol, Term, evaluate, symbols_in
from abreast_engine.torch_private.decompositions import parameters
from abreast_engine.torch_private.ops import Op

Shapes = tuple[tuple[int, ...], ...]
Sizes = dict[Symbol, int]


@dataclass(eq=False, slots=True)
class Value:
    """A tensor in a graph. In a graph read from a program, the steps' results have no shapes yet."""

    dtype: torch.dtype = torch.float32
    shape: tuple[Size, ...] = ()
    constant: torch.Tensor | None = None

    @classmethod
    def of(cls, constant: torch.Tensor) -> "Value":
        return cls(constant.dtype, tuple(constant.shape), constant)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def symbols(self) -> set[Symbol]:
        return set(symbols_in(*self.shape))


class Here:
    """Stands for the device that a graph runs on."""


def expect(condition: object) -> None:
    """The op of a guard step: the example is on this graph's path only if `condition` is true."""


def size_of(tensor: torch.Tensor, dim: int) -> int:
    """The op of a step that names a data-dependent size."""
    return tensor.shape[dim]


@dataclass(eq=False, slots=True)
class Step:
    op: Any  # an op of torch's, or any function of the arguments
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # a Value, a Symbol, None, or a list of these
    line: str = ""  # the user's

    @property
    def arguments(self) -> Iterator[Any]:
        return leaves((self.args, tuple(self.kwargs.values())))

    @property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in self.arguments if isinstance(leaf, Value)]

    @property
    def outputs(self) -> list[Value]:
        return [leaf for leaf in leaves(self.result) if isinstance(leaf, Value)]

    @property
    def is_random(self) -> bool:
        if self.op is torch.ops.aten.scaled_dot_product_attention.default:
            return bool(self.named("dropout_p"))
        return torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ())

    @property
    def is_view(self) -> bool:
        return isinstance(self.op, Op) and facts_of(self.op).view

    def named(self, name: str) -> Any:
        """The argument that the op's schema calls `name`."""
        schema = parameters(self.op)
        position = schema.names.index(name)
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, schema.defaults.get(name))

    def mapped(self, change: Callable[[Any], Any]) -> "Step":
        """This step with `change` applied to each argument."""
        kwargs = {name: map_leaves(change, arg) for name, arg in self.kwargs.items()}
        return Step(self.op, map_leaves(change, self.args), kwargs, self.result, self.line)


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]
    guards: list[Term] = field(default_factory=list)  # on the sizes of the inputs

    @property
    def constants(self) -> list[Value]:
        used = [value for step in self.steps for value in step.inputs] + self.outputs
        return unique(value for value in used if value.constant is not None)

    @property
    def symbols(self) -> list[Symbol]:
        terms = [size for value in self.inputs for size in value.shape]
        return list(
            dict.fromkeys(symbols_in(*terms, *(item for step in self.steps for item in step.arguments)))
        )

    @property
    def is_random(self) -> bool:
        return any(step.is_random for step in self.steps)

    def bind(self, shapes: Shapes) -> Sizes | None:
        """The symbols' values for inputs of these shapes, or None if the graph does not hold for them."""
        if [len(shape) for shape in shapes] != [value.ndim for value in self.inputs]:
            return None
        dims = [
            pair
            for value, shape in zip(self.inputs, shapes, strict=True)
            for pair in zip(value.shape, shape, strict=True)
        ]
        sizes = {size: actual for size, actual in dims if isinstance(size, Symbol)}
        try:
            holds = all(evaluate(guard, sizes) for guard in self.guards)
            return sizes if holds and all(evaluate(size, sizes) == actual for size, actual in dims) else None
        except ArithmeticError:
            return None


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, list | tuple):
        for item in nest:
            yield from leaves(item)
    else:
        yield nest


def map_leaves(change: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, list):
        return [map_leaves(change, item) for item in nest]
    if isinstance(nest, tuple):
        return tuple(map_leaves(change, item) for item in nest)
    return change(nest)


def unique(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))


def shapes_of(tensors: Sequence[Any]) -> Shapes:
    """Plain Python numbers count as 0-d."""
    return tuple([getattr(tensor, "shape", ()) for tensor in tensors])
