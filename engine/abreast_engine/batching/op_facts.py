"""What the plumbing needs to know of an op, read once from its schema and tags."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast_engine.registry import Entry, entry, overloads
from abreast_engine.torch_private.dispatch import is_composite, schema
from abreast_engine.torch_private.ops import Op

aten = torch.ops.aten

# These update their running statistics when training, and their schemas do not say so.
_UNDECLARED_WRITERS = (
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
)
_STATISTICS = ("running_mean", "running_var")
# These return views, and their schemas do not say so.
_UNDECLARED_VIEWS = ("unsafe_split", "unsafe_split_with_sizes", "_unsafe_view")


@dataclass(frozen=True, slots=True)
class Facts:
    op: Op
    entry: Entry
    positions: dict[str, int]  # of the arguments, by name
    defaults: dict[str, Any]
    tensor_lists: tuple[int, ...]
    written: tuple[str, ...]
    outs: tuple[str, ...]  # the `out=` arguments
    returned: tuple[str | None, ...]  # for each result, the written argument that it is, if any
    view: bool
    reshapes_self: bool
    random: bool
    composite: bool
    plain: bool  # needs nothing but its rule

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position = self.positions.get(name, len(args))
        return args[position] if position < len(args) else kwargs.get(name, self.defaults.get(name))

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that this call writes to."""
        names = self.written
        if self.argument("training", args, kwargs) is False:
            names = tuple(name for name in names if name not in (*_STATISTICS, "noise"))
        return tensors_in([self.argument(name, args, kwargs) for name in names])


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors in an op's arguments or results."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


FACTS: dict[int, Facts] = {}  # by id, since hashing an op runs Python


def facts_of(op: Op) -> Facts:
    return FACTS.get(id(op)) or FACTS.setdefault(id(op), _read(op))


def _read(op: Op) -> Facts:
    arguments, returns = schema(op).arguments, schema(op).returns
    name = schema(op).name.removeprefix("aten::")
    writes = {a.name: a.alias_info.before_set for a in arguments if a.alias_info and a.alias_info.is_write}
    written = (*writes, *(_STATISTICS if name in _UNDECLARED_WRITERS else ()))
    returned = tuple(
        next(
            (name for name, alias in writes.items() if r.alias_info and alias == r.alias_info.before_set),
            None,
        )
        for r in returns
    )
    aliases = any(r.alias_info and not r.alias_info.is_write for r in returns)
    random = torch.Tag.nondeterministic_seeded in op.tags and not is_composite(op)
    return Facts(
        op=op,
        entry=entry(op),
        positions={argument.name: position for position, argument in enumerate(arguments)},
        defaults={argument.name: argument.default_value for argument in arguments},
        tensor_lists=tuple(
            position
            for position, a in enumerate(arguments)
            if not a.kwarg_only and "List" in str(a.type) and "Tensor" in str(a.type)
        ),
        written=written,
        outs=tuple(a.name for a in arguments if a.kwarg_only and a.name in writes),
        returned=returned,
        view=(aliases and name != "lift_fresh") or name in _UNDECLARED_VIEWS,
        reshapes_self=torch.Tag.inplace_view in op.tags or name in ("set_", "resize_", "resize_as_"),
        random=random,
        composite=is_composite(op),
        plain=not (written or random or name in ("detach", "_local_scalar_dense")),
    )


@functools.cache
def functional_twin(op: Op) -> Op | None:
    """The op that returns what an in-place or `out=` op writes."""
    facts = facts_of(op)
    namespace, name = schema(op).name.split("::")
    if not facts.outs:
        if len(facts.written) != 1 or facts.positions[facts.written[0]] != 0 or not name.endswith("_"):
            return None
        name = name.replace("__i", "__", 1) if name.startswith("__i") else name[:-1]
    wanted = [(str(a.type), a.kwarg_only) for a in schema(op).arguments if a.name not in facts.outs]
    packet = getattr(getattr(torch.ops, namespace), name, None)
    for twin in overloads(packet) if packet else []:
        if [(str(a.type), a.kwarg_only) for a in schema(twin).arguments] == wanted and not schema(
            twin
        ).is_mutable:
            return twin
    return None
