"""What torch knows of its own ops: which exist, their parameters, and its decompositions of them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table

from abreast_engine.torch_private.ops import Op


class Parameters(NamedTuple):
    names: tuple[str, ...]
    defaults: dict[str, Any]
    tensors: tuple[str, ...]  # those that take one tensor
    lists: tuple[str, ...]  # those that take a list of anything


@functools.cache
def parameters(op: Op) -> Parameters:
    arguments = op._schema.arguments
    return Parameters(
        tuple(a.name for a in arguments),
        {a.name: a.default_value for a in arguments if a.has_default_value()},
        tuple(a.name for a in arguments if str(a.type) in ("Tensor", "Optional[Tensor]")),
        tuple(a.name for a in arguments if "List" in str(a.type)),
    )


@functools.cache
def _overload_names() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            found.setdefault(name, []).append(overload or "default")
    return found


def aten_names() -> list[str]:
    return list(_overload_names())


def aten_ops(name: str) -> list[Op]:
    """The overload that "sum.default" names, or for "sum" all but the composite and `out=` ones.

    There are none if this version of torch lacks the op.
    """
    name, _, wanted = name.partition(".")
    overloads = [each for each in _overload_names().get(name, ()) if wanted in ("", each)]
    ops = [getattr(getattr(torch.ops.aten, name), overload) for overload in overloads]
    return ops if wanted else [op for op in ops if not _is_composite(op) and not _has_out(op)]


def _is_composite(op: Op) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def _has_out(op: Op) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def torch_decomposition(op: Op) -> Callable[..., Any] | None:
    return decomposition_table.get(op)
