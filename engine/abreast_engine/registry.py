"""One entry per op, holding all that the engine knows of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from abreast_engine.torch_private.dispatch import op_of
from abreast_engine.torch_private.ops import Op, OpPacket

# rule(in_dims, *args, **kwargs) -> (out, out_dims). `in_dims` has one item per positional argument: its
# batch dim, None if it is not batched, or a list of these for a list of tensors. `out_dims` mirrors `out`.
Rule = Callable[..., tuple[Any, Any]]

# positions(dim, out, *args, **kwargs) -> the dim of each positional argument that lines up with `dim` of the
# output, in the form of `in_dims`; or None if the op mixes positions along `dim`. It sees shapes only.
Positions = Callable[..., tuple[Any, ...] | None]


@dataclass(slots=True)
class Entry:
    rule: Rule | None = None
    decomposition: Callable[..., Any] | None = None  # the op in terms of other ops, for one example
    positions: Positions | None = None
    allowed: bool = False  # in submitted programs


ENTRIES: dict[Op, Entry] = {}


def entry(op: Op) -> Entry:
    return ENTRIES.get(op) or ENTRIES.setdefault(op, Entry())


def overloads(op: Op | OpPacket) -> list[Op]:
    return [getattr(op, name) for name in op.overloads()] if isinstance(op, OpPacket) else [op]


def register_rule(op: Op | OpPacket) -> Callable[[Rule], Rule]:
    """Makes the decorated function the batch rule of `op`."""

    def register(rule: Rule) -> Rule:
        for overload in overloads(op_of(op)):
            entry(overload).rule = rule
        return rule

    return register
