"""Serves an op on batched tensors: by its rule, else by a decomposition, else by the loop."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching import births
from abreast_engine.batching.data_shapes import BY_COUNTING
from abreast_engine.batching.level import Level
from abreast_engine.batching.loop import Arguments, Keywords, check_accepted, loop
from abreast_engine.batching.op_facts import Facts, tensors_in
from abreast_engine.batching.tensor import (
    BatchedTensor,
    broadcast,
    hold,
    is_batched,
    memory_of,
    value_of,
    wrap_fresh,
    wrap_view,
)
from abreast_engine.errors import EngineError
from abreast_engine.torch_private.dispatch import decomposition, pop_mode, push_mode


def any_batched(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> bool:
    for arg in args:
        if type(arg) is BatchedTensor and arg.level is level:
            return True
    if facts.tensor_lists and any(is_batched(tensor, level) for tensor in tensors_in(args)):
        return True
    return bool(kwargs) and _batched_keyword(level, kwargs)


def _batched_keyword(level: Level, kwargs: Keywords) -> bool:
    return any(is_batched(tensor, level) for tensor in tensors_in(list(kwargs.values())))


def serve(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    try:
        result = by_rule(level, facts, args, kwargs)
        if result is NotImplemented:
            result = by_decomposition(level, facts, args, kwargs)
    except Exception as failure:
        if level.call.traced or isinstance(failure, EngineError):
            raise
        return loop(level, facts, args, kwargs, failure)
    return loop(level, facts, args, kwargs) if result is NotImplemented else result


def by_rule(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    rule = facts.entry.rule
    if rule is None:
        return NotImplemented
    if kwargs and _batched_keyword(level, kwargs):
        args, kwargs = _keywords_as_positions(level, facts, args, kwargs)
    values, dims = list(args), [None] * len(args)
    _unwrap(level, values, dims)
    for position in facts.tensor_lists:
        if position < len(args) and args[position] is not None:
            values[position], dims[position] = list(args[position]), [None] * len(args[position])  # type: ignore[call-overload]
            _unwrap(level, values[position], dims[position])
    # The keys of the vmap's caller turn autograd back on, so the values get a history of their own.
    with level.outside():
        result = rule(tuple(dims), *values, **kwargs)
        if result is NotImplemented:
            return result
        if facts.written and all(facts.returned):
            return None
        return _wrapped(level, facts, args, *result)


def _keywords_as_positions(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    """`in_dims` has no place for keywords, so all up to the last batched one go by position."""
    last = max(
        facts.positions[name] for name, value in kwargs.items() if _batched_keyword(level, {name: value})
    )
    names = list(facts.positions)[: last + 1]
    rest = {name: value for name, value in kwargs.items() if name not in names}
    return tuple(facts.argument(name, args, kwargs) for name in names), rest


def _unwrap(level: Level, values: list[Any], dims: Any) -> None:
    for position, arg in enumerate(values):
        if type(arg) is BatchedTensor and arg.level is level:
            values[position] = arg.value if arg.rows is level.rows else value_of(arg)
            dims[position] = arg.bdim
            if arg.held is not None and level.transforms:
                values[position], dims[position] = arg.held, None


def _wrapped(level: Level, facts: Facts, args: Arguments, out: Any, dim: Any) -> Any:
    if isinstance(out, Tensor):
        if dim is None:
            return _unbatched_result(level, facts, out)
        if facts.view and is_batched(args[0], level):
            return wrap_view(out, dim, args[0])
        return wrap_fresh(out, dim, level)
    if isinstance(out, list | tuple):
        dims = dim if isinstance(dim, list | tuple) else [dim] * len(out)
        items = [
            _wrapped(level, facts, args, item, item_dim) for item, item_dim in zip(out, dims, strict=True)
        ]
        return items if isinstance(out, list) else tuple(items)
    return out


def _unbatched_result(level: Level, facts: Facts, out: Tensor) -> Any:
    if level.transforms:
        return hold(out, level)
    if facts.view:
        return out
    # Autograd is about to give the result the wrappers' history, in place of the one that it has.
    return broadcast(out, level) if out.requires_grad else births.noted(level, facts.op, out)


def by_decomposition(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    result = NotImplemented
    if facts.entry.decomposition is not None:
        check_accepted(level, facts, args, kwargs)
        result = for_one_example(level, facts.entry.decomposition, *args, **kwargs)
        if result is not NotImplemented and not (facts.view or facts.written or facts.composite):
            result = _owning(level, result, {memory_of(tensor) for tensor in tensors_in(args)})
    if result is NotImplemented and facts.composite:
        result = for_one_example(level, decomposition(facts.op, level.call.traced), *args, **kwargs)
    if result is NotImplemented and facts.op in BY_COUNTING:
        result = for_one_example(level, BY_COUNTING[facts.op], *args, **kwargs)
    return result


def _owning(level: Level, result: Any, inputs: set[int]) -> Any:
    """A decomposition may return an input where the op itself returns new memory."""
    if isinstance(result, list | tuple):
        items = [_owning(level, item, inputs) for item in result]
        return items if isinstance(result, list) else tuple(items)
    if not isinstance(result, Tensor):
        return result
    if not is_batched(result, level) and result.requires_grad:
        with level.outside():
            return broadcast(result, level)
    return for_one_example(level, torch.clone, result) if memory_of(result) in inputs else result


def for_one_example(level: Level, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs per-example code from inside the level's handler, where its mode is otherwise off."""
    push_mode(level.mode)
    level.decomposing += 1
    try:
        return fn(*args, **kwargs)
    finally:
        level.decomposing -= 1
        pop_mode()
