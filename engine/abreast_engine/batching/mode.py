"""Where every op enters a level.

Each level has a mode on torch's thread-local stack, the innermost on top. A mode is off the stack while it
handles an op, so the ops of a rule go on to the next level out, as does an op with nothing batched here.
"""

from typing import Any

import torch

from abreast_engine.batching import births, functions, gradients
from abreast_engine.batching.divergence import agreed
from abreast_engine.batching.draws import draws_now, serve_draw
from abreast_engine.batching.indexing import note_write
from abreast_engine.batching.level import Level
from abreast_engine.batching.loop import Arguments, Keywords
from abreast_engine.batching.op_facts import FACTS, Facts, facts_of, tensors_in
from abreast_engine.batching.outer_transforms import all_held, serve_held
from abreast_engine.batching.plumbing import any_batched, for_one_example, serve
from abreast_engine.batching.tensor import memory_of, value_of, wrap_view
from abreast_engine.batching.writes import log_shared_write, serve_write
from abreast_engine.torch_private.dispatch import (
    READ_SCALAR,
    DispatchMode,
    called_by_dispatcher,
    decomposition,
    never_compiled,
)
from abreast_engine.torch_private.ops import Op
from abreast_engine.torch_private.transforms import in_custom_function

_DETACH = torch.ops.aten.detach.default


class LevelMode(DispatchMode):
    def __init__(self, level: Level) -> None:
        self.level = level

    @never_compiled
    def __torch_dispatch__(self, op: Op, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        level, facts, kwargs = self.level, FACTS.get(id(op)), kwargs or {}
        if facts is None:
            if not isinstance(op, Op):
                return _higher_order(level, op, args, kwargs)
            facts = facts_of(op)
        if level.stop is not None:
            raise level.stop
        if level.transforms and not level.admitted:
            level.run_alone(op, "code outside Python calls it, and may pass it a tensor of torch.func")
        batched = any_batched(level, facts, args, kwargs)
        if torch.is_grad_enabled():
            if batched:
                gradients.check_recording(level, args)
        elif level.grad_was_on and in_custom_function() and functions.check_forward(level, args) and batched:
            with torch.enable_grad():
                return self.__torch_dispatch__(op, types, args, kwargs)
        result = _served(level, facts, args, kwargs, batched)
        if level.application is not None and not level.decomposing:
            functions.note_result(level, level.application, result)
        return result


def _served(level: Level, facts: Facts, args: Arguments, kwargs: Keywords, batched: bool) -> Any:
    if facts.random and draws_now(facts, args, kwargs):
        return _noting_writes(serve_draw, level, facts, args, kwargs)
    if not batched:
        return _noting_writes(_pass_through, level, facts, args, kwargs)
    if not facts.plain:
        if facts.written:
            return _noting_writes(serve_write, level, facts, args, kwargs)
        if facts.op is READ_SCALAR:
            return facts.op(agreed(args[0], "item()"))
        if facts.op is _DETACH:
            return _detach(level, args[0])
    if level.transforms and all_held(level, args, kwargs):
        return serve_held(level, facts, args, kwargs)
    return serve(level, facts, args, kwargs)


def _higher_order(level: Level, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    if not level.alone:
        level.run_alone(op, "it takes functions as arguments; Python's own `if` and `while` are batched")
    return op(*args, **kwargs)


def _noting_writes(handler: Any, level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    result = handler(level, facts, args, kwargs)
    for target in facts.targets(args, kwargs) if level.gathered else ():
        note_write(level, target)
    return result


def _pass_through(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    op = facts.op
    if facts.composite and torch.Tag.nondeterministic_seeded in op.tags:  # its parts make the draws
        return for_one_example(level, decomposition(op, level.call.traced), *args, **kwargs)
    if level.alone:
        return op(*args, **kwargs)
    if facts.written:
        log_shared_write(level, facts, args, kwargs)
    if level.decomposing or (level.call.births and op in level.call.births):
        with level.keys():  # no autograd above this handler will record the op for the values
            result = op(*args, **kwargs)
    else:
        result = op(*args, **kwargs)
    if any(facts.returned):
        return result
    if facts.composite:  # it may or may not return a view, whatever its schema says
        inputs = {memory_of(tensor) for tensor in tensors_in(args)}
        is_view = any(memory_of(tensor) in inputs for tensor in tensors_in(result))
        return result if is_view else births.noted(level, op, result)
    return result if facts.view else births.noted(level, op, result)


def _detach(level: Level, tensor: Any) -> Any:
    value = value_of(tensor)
    if called_by_dispatcher():  # else autograd is saving a result, whose value must keep its history
        with level.outside():
            value = value.detach()
    return wrap_view(value, tensor.bdim, tensor)
