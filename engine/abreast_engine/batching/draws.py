"""Random ops: the three randomness modes, and the replay of draws when the function runs again.

An example that took a branch because of a draw must see that draw in its next run too. A new one would bias
which branches are taken.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching import births
from abreast_engine.batching.level import Draw, Level
from abreast_engine.batching.loop import Arguments, Keywords, loop
from abreast_engine.batching.op_facts import Facts, tensors_in
from abreast_engine.batching.plumbing import any_batched, for_one_example, serve
from abreast_engine.batching.tensor import broadcast, is_batched, value_of, wrap_fresh
from abreast_engine.batching.writes import log_shared_write, prepare_targets, serve_write, with_targets
from abreast_engine.rules.random import FACTORIES, IGNORE_VALUES
from abreast_engine.torch_private.transforms import without_transforms

_SWITCHES = ("dropout_p", "dropout", "train", "training")


def draws_now(facts: Facts, args: Arguments, kwargs: Keywords) -> bool:
    """Whether an op that can draw does so with these arguments."""
    if args and isinstance(args[0], Tensor) and args[0].is_meta:
        return False
    return all(facts.argument(name, args, kwargs) != 0 for name in _SWITCHES if name in facts.positions)


def serve_draw(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    randomness = level.call.randomness
    if randomness == "error":
        level.refuse(
            facts.op,
            'it draws random numbers, and the randomness mode is "error"',
            'Pass randomness="different" or randomness="same" to vmap, or draw outside it',
        )
    if facts.entry.decomposition is not None:  # each of its parts comes back here
        result = for_one_example(level, facts.entry.decomposition, *args, **kwargs)
        if result is not NotImplemented:
            return result
    if randomness == "same":
        return _same(level, facts, args, kwargs)
    result = facts.op(*args, **kwargs) if level.alone else _different(level, facts, args, kwargs)
    if not level.call.traced:
        _replay_or_log(level, facts, tensors_in(result))
    return result


def _different(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    if facts.written:
        return serve_write(level, facts, args, kwargs)
    if facts.op in FACTORIES:
        with level.outside():
            return wrap_fresh(FACTORIES[facts.op](level.size, *args, **kwargs), 0, level)
    if tensors_in(args) and not any_batched(level, facts, args, kwargs):
        with level.outside():
            args = tuple(broadcast(arg, level) if isinstance(arg, Tensor) else arg for arg in args)
    return serve(level, facts, args, kwargs)


def _replay_or_log(level: Level, facts: Facts, results: list[Tensor]) -> None:
    values = [
        without_transforms(value_of(r)).movedim(r.bdim, 0) if is_batched(r, level) else r.unsqueeze(0)
        for r in results
    ]
    if level.drawn < len(level.draws):
        earlier = level.draws[level.drawn]
        if earlier.op is facts.op and [v.shape[1:] for v in earlier.values] == [v.shape[1:] for v in values]:
            # Overwriting the new draw keeps its history, and whatever autograd saved of it.
            with torch.no_grad():
                for value, logged in zip(values, earlier.values, strict=True):
                    value.copy_(logged[level.positions_in(earlier.rows)])
            level.drawn += 1
            return
        del level.draws[level.drawn :]  # this run has left the earlier one's path
    if not level.alone:
        with torch.no_grad():
            level.draws.append(Draw(facts.op, level.rows, [value.clone() for value in values]))
        level.drawn += 1


def _same(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    op = facts.op
    with _nth_draw(level, facts, args, kwargs) as rewind:
        if not any_batched(level, facts, args, kwargs):
            log_shared_write(level, facts, args, kwargs)
            return op(*args, **kwargs) if facts.written else births.noted(level, op, op(*args, **kwargs))
        if op not in IGNORE_VALUES:
            prepare_targets(level, facts, args, kwargs)
            return with_targets(facts, args, kwargs, loop(level, facts, args, kwargs, before_each=rewind))
        like = args[0]
        drawn = op(torch.empty(like.shape, dtype=like.dtype, device=like.device), *args[1:], **kwargs)
    if facts.written:
        return for_one_example(level, torch.ops.aten.copy_.default, like, drawn)
    with level.outside():
        return broadcast(drawn, level)


@contextlib.contextmanager
def _nth_draw(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Iterator[Callable[[], None]]:
    """Starts the nth draw of every run from one state of the generator, and gives a way back to it."""
    if level.call.traced:
        yield lambda: None
        return
    generator = facts.argument("generator", args, kwargs) or _default_generator(args, kwargs)
    now = generator.get_state()
    start = level.call.generator_states.setdefault((level.drawn, generator.device), now)
    level.drawn += 1
    generator.set_state(start)
    try:
        yield lambda: generator.set_state(start)
    finally:
        if start is not now:
            generator.set_state(now)


def _default_generator(args: Arguments, kwargs: Keywords) -> Any:
    device = kwargs.get("device") or next((tensor.device for tensor in tensors_in(args)), torch.device("cpu"))
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    module = torch.get_device_module(device)
    return module.default_generators[module.current_device() if device.index is None else device.index]
