"""The last resort for an op: run it once per example."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.batching import events
from abreast_engine.batching.level import Level
from abreast_engine.batching.op_facts import Facts, tensors_in
from abreast_engine.batching.tensor import innermost, is_batched, value_of, wrap_fresh
from abreast_engine.errors import EngineError, NoRuleError
from abreast_engine.torch_private.nests import tree_flatten, tree_map, tree_unflatten

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_REMEDY = 'Add a rule with register_rule, or pass fallback="loop" to run it once per example'
_MOST_ACCEPTED = 4096
_ACCEPTED: set[tuple[int, str]] = set()


def loop(
    level: Level,
    facts: Facts,
    args: Arguments,
    kwargs: Keywords,
    failure: Exception | None = None,
    before_each: Callable[[], None] = lambda: None,
) -> Any:
    """Runs the op on each example, and splits the batch where shapes, plain results or errors differ.

    After the `failure` of a rule, this finds the examples at fault and the errors that they get alone.
    """
    op = facts.op
    if not facts.written and any(tensor.is_meta for tensor in tensors_in(args)):
        return _on_meta(level, facts, args, kwargs)
    may_loop = not level.call.traced and (
        level.call.fallback == "loop" or torch.Tag.dynamic_output_shape in op.tags or level.size == 0
    )
    if failure is None and not may_loop:
        if not level.call.traced:
            try_one_example(level, facts, args, kwargs)  # a rule leaves invalid arguments to the op
        level.refuse(op, "it has no batch rule for these arguments", _REMEDY, NoRuleError)
    if facts.view and level.size:
        _give_up_on_view(level, facts, args, kwargs, failure)
    if facts.written and _writes_with_history(args, kwargs):
        level.run_alone(op, "it writes in place to a tensor that needs gradients, and has no batch rule")

    outcomes: list[Any] = []
    with level.outside():
        for example_args, example_kwargs in _examples(level, args, kwargs):
            before_each()
            try:
                outcomes.append(op(*example_args, **example_kwargs))
            except EngineError:
                raise
            except Exception as error:
                outcomes.append(error)
    if any(x.layout != torch.strided or x.is_nested or x.is_quantized for x in tensors_in(outcomes)):
        level.run_alone(op, "its result is not a dense tensor")
    if not any(isinstance(outcome, Exception) for outcome in outcomes):
        if not may_loop:
            level.refuse(op, f"its batch rule failed ({failure!r})", _REMEDY, NoRuleError)
        if level.size:
            events.report(level.call.watchers, "loop", op)

    alike: dict[str, list[int]] = {}
    for position, outcome in enumerate(outcomes):
        alike.setdefault(_signature(outcome), []).append(position)
    if len(alike) > 1:
        outcomes = [outcomes[i] for i in level.split([np.array(group) for group in alike.values()], op)]
    if isinstance(outcomes[0], Exception):
        raise outcomes[0] from None
    with level.outside():
        return _stacked(level, facts, outcomes)


def try_one_example(level: Level, facts: Facts, args: Arguments, kwargs: Keywords, position: int = 0) -> Any:
    """What the op returns or raises for one example. Writes go to a copy."""

    def copied(leaf: Any) -> Any:
        if is_batched(leaf, level):
            return _example(leaf, position).clone() if facts.written else _example(leaf, position)
        return leaf

    with torch.no_grad(), level.outside():
        return facts.op(*tree_map(copied, args), **tree_map(copied, kwargs))


def check_accepted(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> None:
    """A decomposition may accept what the op refuses, so the op sees each kind of call once."""
    # A backward kernel trusts what its forward kernel saved, and a decomposition may save something else.
    if level.call.traced or not level.size or facts.random or facts.written or "backward" in facts.op.name():
        return
    key = id(facts.op), _signature([args, list(kwargs.items())])
    if key not in _ACCEPTED:
        try_one_example(level, facts, args, kwargs)
        if len(_ACCEPTED) >= _MOST_ACCEPTED:
            _ACCEPTED.clear()
        _ACCEPTED.add(key)


def fails_alone(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> bool:
    try:
        for position in range(level.size):
            try_one_example(level, facts, args, kwargs, position)
    except Exception:
        return True
    return False


def _on_meta(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    """Tensors without values are all alike. Autograd uses them to find the shapes of zero gradients."""
    return _stacked(level, facts, [try_one_example(level, facts, args, kwargs)] * max(level.size, 1))


def _give_up_on_view(level: Level, facts: Facts, args: Arguments, kwargs: Keywords, failure: Any) -> None:
    """A loop would copy, and a write to the copy would be lost."""
    if failure is not None:
        try_one_example(level, facts, args, kwargs)
        if level.call.fallback == "error":
            raise failure
    level.run_alone(facts.op, "it returns a view and has no batch rule for these arguments")


def _writes_with_history(args: Arguments, kwargs: Keywords) -> bool:
    """Examples share a version counter, so a write to one would spoil what autograd saved of the last."""
    tensors = tensors_in([args, list(kwargs.values())])
    return torch.is_grad_enabled() and any(innermost(tensor).requires_grad for tensor in tensors)


def _example(tensor: Any, position: int) -> Tensor:
    value = value_of(tensor)
    if tensor.level.size == 0:  # a stand-in, to learn the shapes of the results
        return value.new_zeros(tensor.shape)
    return value.select(tensor.bdim, position)


def _examples(level: Level, args: Arguments, kwargs: Keywords) -> list[Any]:
    leaves, structure = tree_flatten((args, kwargs))
    return [
        tree_unflatten([_example(leaf, i) if is_batched(leaf, level) else leaf for leaf in leaves], structure)
        for i in range(max(level.size, 1))
    ]


def _signature(outcome: Any) -> str:
    if isinstance(outcome, list | tuple):
        return str([_signature(item) for item in outcome])
    return f"{outcome.shape} {outcome.dtype}" if isinstance(outcome, Tensor) else repr(outcome)


def _stacked(level: Level, facts: Facts, outcomes: list[Any]) -> Any:
    first = outcomes[0]
    if isinstance(first, list | tuple):
        return type(first)([_stacked(level, facts, list(column)) for column in zip(*outcomes, strict=True)])
    if not isinstance(first, Tensor):
        return first
    order = sorted(range(first.dim()), key=lambda dim: -first.stride()[dim])  # keeps each example's layout
    stacked = torch.stack([outcome.permute(order) for outcome in outcomes])[: level.size]
    return wrap_fresh(stacked.permute(0, *(order.index(dim) + 1 for dim in range(first.dim()))), 0, level)
