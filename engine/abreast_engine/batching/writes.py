"""Ops that change a tensor: in place, through `out=`, or by reshaping it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching import births
from abreast_engine.batching.level import Level, UndoLog
from abreast_engine.batching.loop import Arguments, Keywords, fails_alone, loop, try_one_example
from abreast_engine.batching.op_facts import Facts, functional_twin, tensors_in
from abreast_engine.batching.plumbing import by_decomposition, by_rule, for_one_example
from abreast_engine.batching.tensor import (
    BatchedTensor,
    is_batched,
    memory_of,
    owner_of,
    value_of,
    wrap,
)
from abreast_engine.errors import EngineError
from abreast_engine.torch_private.dispatch import below_autograd, copy_metadata

aten = torch.ops.aten


def serve_write(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    if facts.reshapes_self:
        return _reshape_in_place(level, facts, args, kwargs)
    if facts.composite and facts.entry.rule is None:  # its parts say what is really written
        return by_decomposition(level, facts, args, kwargs)
    prepare_targets(level, facts, args, kwargs)
    return with_targets(facts, args, kwargs, _write(level, facts, args, kwargs))


def _write(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    try:
        for attempt in (by_rule, by_decomposition, _by_twin):
            if (result := attempt(level, facts, args, kwargs)) is not NotImplemented:
                return result
    except Exception as failure:
        if level.call.traced or isinstance(failure, EngineError):
            raise
        if level.size == 0:
            return try_one_example(level, facts, args, kwargs)
        # Some examples may have been written already, so the op cannot simply be looped.
        cause = f"it failed part of the way through a write ({failure!r})"
        level.run_alone(facts.op, cause, forced=fails_alone(level, facts, args, kwargs))
    return loop(level, facts, args, kwargs)


def prepare_targets(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> None:
    for target in facts.targets(args, kwargs):
        if not is_batched(target, level):
            births.batch_from_birth(level, facts.op, target)
        assert type(target) is BatchedTensor, "batch_from_birth ends the run"
        owner = owner_of(target)
        if level.rows is not None and owner.views:
            views = [(ref, view) for ref in owner.views if (view := ref()) is not None]
            owner.views = [ref for ref, _ in views]
            if any(view.viewed_at is not level.rows for _, view in views):
                level.run_again()  # a split has given the view a copy of its own, which would miss the write
        if owner.views and not level.call.traced and _partly_overlaps(target, tensors_in(args)):
            level.run_alone(facts.op, "it writes over its own input", forced=True)
        if owner.before_write is not None:
            owner.before_write()


def _partly_overlaps(target: BatchedTensor, inputs: list[Tensor]) -> bool:
    """Torch refuses this where it can tell, which is for one example but not for a batch."""
    for other in inputs:
        if other is not target and type(other) is BatchedTensor and owner_of(other) is owner_of(target):
            mine, theirs = _dense_span(target), _dense_span(other)
            if mine and theirs and mine.start < theirs.stop and theirs.start < mine.stop:
                return mine != theirs or target.stride() != other.stride()
    return False


def _dense_span(tensor: Tensor) -> range | None:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (
        range(tensor.storage_offset(), tensor.storage_offset() + extent) if extent == tensor.numel() else None
    )


def with_targets(facts: Facts, args: Arguments, kwargs: Keywords, result: Any) -> Any:
    """`result`, with the written arguments themselves where the op returns them."""
    if not any(facts.returned):
        return result
    results = [
        facts.argument(name, args, kwargs) if name else result[position]
        for position, name in enumerate(facts.returned)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _by_twin(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    twin = functional_twin(facts.op)
    if twin is None:
        return NotImplemented
    targets = facts.targets(args, kwargs)
    inputs = args
    recorded = torch.is_grad_enabled() and (
        level.has_history or any(t.requires_grad for t in tensors_in(args))
    )
    if recorded and not facts.outs and isinstance(args[0], Tensor):
        # The twin may save its inputs for backward, and the copy below would spoil them.
        inputs = (for_one_example(level, torch.clone, args[0]), *args[1:])
    options = {name: value for name, value in kwargs.items() if name not in facts.outs}
    results = tensors_in(for_one_example(level, twin, *inputs, **options))
    pairs = list(zip(targets, results, strict=True))
    if any(t.dtype != r.dtype or (t.shape != r.shape and not facts.outs) for t, r in pairs):
        try_one_example(level, facts, args, kwargs)
    for target, result in pairs:
        if facts.outs and target.shape != result.shape:
            for_one_example(level, aten.resize_.default, target, result.shape)
        for_one_example(level, aten.copy_.default, target, result)
    return None


def _reshape_in_place(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    target, op = args[0], facts.op
    if op is aten.resize_as_.default and not is_batched(target, level):
        return target.resize_(args[1].shape)
    if not is_batched(target, level):
        births.batch_from_birth(level, op, target)
    if op in (aten.resize_.default, aten.resize_as_.default):
        shape = args[1] if op is aten.resize_.default else args[1].shape
        source = for_one_example(level, _resized, level, target, shape, kwargs.get("memory_format"))
    elif op is not aten.set_.source_Tensor and (twin := functional_twin(op)) is not None:
        source = for_one_example(level, twin, *args, **kwargs)
    else:
        level.run_alone(op, "it changes which memory a tensor refers to")
    _rebind(target, source)
    return target


def _resized(level: Level, target: BatchedTensor, shape: Any, memory_format: Any) -> Tensor:
    count = torch.Size(shape).numel()
    plain = memory_format in (None, torch.contiguous_format) and target.is_contiguous()
    if plain and count <= target.numel():
        return target.view(-1)[:count].view(shape)
    if not plain or target.numel() or target.owner is not None or target.views or target.before_write:
        level.run_alone(aten.resize_.default, "it reaches memory beyond the tensor's own elements")
    return target.new_empty(shape)


def _rebind(target: BatchedTensor, source: BatchedTensor) -> None:
    if target.before_write is not None:
        # Whoever watches for writes needs the tensor in its old shape, so that becomes the owner.
        owner = wrap(value_of(target), target.bdim, target.level)
        owner.before_write, owner.views = target.before_write, [*(target.views or ()), weakref.ref(target)]
        target.before_write, target.views, target.viewed_at = None, None, target.rows
        for reference in owner.views:
            if (view := reference()) is not None:
                view.owner = owner
    target.held = None
    target.value, target.bdim, target.rows = value_of(source), source.bdim, source.rows
    copy_metadata(source, target)


def log_shared_write(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> None:
    """Makes an unbatched write to a tensor from outside land once, however often the function runs."""
    if level.call.traced or level.alone or facts.reshapes_self:
        return
    for target in facts.targets(args, kwargs):
        memory = memory_of(target)
        if memory in level.made:
            continue
        if memory not in level.written:
            level.written.add(memory)
            undo(level.call.overwritten.pop(memory, {}))
        log = level.call.overwritten.setdefault(memory, {})
        if id(target) not in log:
            log[id(target)] = target, target.clone()


def undo(log: UndoLog) -> None:
    with torch.no_grad(), below_autograd():
        for target, before in reversed(log.values()):
            if target.shape == before.shape:
                target.copy_(before)
