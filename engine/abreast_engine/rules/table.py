"""How families of ops get into the registry, and the view of a call that most rules are written against.

A rule or decomposition returns NotImplemented for arguments that it does not handle. That includes those that
the op would refuse for one example but accept for a batch: the loop then raises the op's own error.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast_engine.registry import entry
from abreast_engine.rules.dims import fold, to_front, unfold
from abreast_engine.torch_private.decompositions import aten_ops, parameters, torch_decomposition
from abreast_engine.torch_private.ops import Op

Function = TypeVar("Function", bound=Callable[..., Any])


class Call:
    """An op's arguments by their names in its schema. Those that are batched have the batch dim first."""

    __slots__ = ("arguments", "batched", "op", "parameters", "size")
    size: int  # of the batch

    def __init__(self, op: Op, in_dims: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.op = op
        self.parameters = parameters(op)
        self.arguments = arguments = kwargs
        self.batched: dict[str, Any] = {}  # True for a tensor; for a list, a flag per item
        for name, value, bdim in zip(self.parameters.names, args, in_dims, strict=False):
            if type(bdim) is int:
                value = self._take(value, bdim)
                self.batched[name] = True
            elif bdim is not None and any(d is not None for d in bdim):
                value = [x if d is None else self._take(x, d) for x, d in zip(value, bdim, strict=True)]
                self.batched[name] = [d is not None for d in bdim]
            arguments[name] = value

    def _take(self, x: Tensor, bdim: int) -> Tensor:
        self.size = x.shape[bdim]
        return to_front(x, bdim)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name] if name in self.arguments else self.parameters.defaults[name]

    def tensors(self) -> list[str]:
        """The names of the tensor arguments that were given."""
        return [name for name in self.parameters.tensors if self.arguments.get(name) is not None]

    def only(self, *names: str) -> bool:
        """Whether no other argument is batched."""
        return all(name in names for name in self.batched)

    def rank(self, name: str) -> int:
        return int(self[name].dim()) - (name in self.batched)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self[name].shape)[name in self.batched :]

    def stacked(self, name: str) -> Tensor:
        """The argument as [B, ...], whether or not it is batched."""
        x: Tensor = self[name]
        return x if name in self.batched else x.expand(self.size, *x.shape)

    def folded(self, /, **dims: int) -> dict[str, Tensor]:
        """Those of the named arguments that were given, each with the batch folded into one of its dims."""
        return {name: fold(self.stacked(name), dim) for name, dim in dims.items() if self[name] is not None}

    def unfolded(self, out: Any, *dims: int) -> Any:
        """Takes the batch back out of one dim of each output: the first, unless `dims` says."""
        if isinstance(out, Tensor):
            return unfold(out, self.size, *dims)
        pairs = zip(out, dims or (0,) * len(out), strict=True)
        return tuple(None if x is None else unfold(x, self.size, dim) for x, dim in pairs)

    def run(self, /, **changes: Any) -> Any:
        """Calls the op, with some arguments replaced."""
        return self.op(**(self.arguments | changes))


@dataclass(slots=True)
class Shared:
    """Marks an output that has no batch dim."""

    value: Any


def _with_dims(out: Any) -> tuple[Any, Any]:
    if isinstance(out, Tensor):
        return out, 0
    if isinstance(out, tuple | list):
        nest = list if isinstance(out, list) else tuple
        pairs = [_with_dims(item) for item in out]
        return nest(value for value, _ in pairs), nest(dim for _, dim in pairs)
    return (out.value if isinstance(out, Shared) else out), None


def require(condition: Tensor, message: str) -> None:
    """Raises unless every element is true, without Python reading a value."""
    torch.ops.aten._assert_async.msg(condition.all(), message)


def ops(names: str) -> list[Op]:
    return [op for name in names.split() for op in aten_ops(name)]


def batches(names: str, **options: Any) -> Callable[[Function], Function]:
    """Makes `rule(call, **options)`, whose outputs have the batch dim first, the rule of the named ops."""

    def register(rule: Function) -> Function:
        def adapted(op: Op, in_dims: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
            out = rule(Call(op, in_dims, args, kwargs), **options)
            return out if out is NotImplemented else _with_dims(out)

        for op in ops(names):
            entry(op).rule = functools.partial(adapted, op)
        return rule

    return register


def decomposes(names: str) -> Callable[[Function], Function]:
    """Makes a function of one example the decomposition of the named ops."""

    def register(decomposition: Function) -> Function:
        for op in ops(names):
            entry(op).decomposition = decomposition
        return decomposition

    return register


def use_torch_decompositions(names: str) -> None:
    for op in ops(names):
        entry(op).decomposition = torch_decomposition(op)
