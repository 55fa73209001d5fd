"""vmap inside `torch.func.grad`, `jvp` and the like.

Those transforms act before any mode, so they would wrap our wrappers, and track one example. A level
therefore takes them off torch's stack while the function runs, and puts them back around each rule, where
they track the values. Their tensors cannot be used without them, so each is held in a wrapper until it
reaches a rule.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching import functions
from abreast_engine.batching.level import Level
from abreast_engine.batching.loop import Arguments, Keywords
from abreast_engine.batching.op_facts import Facts, tensors_in
from abreast_engine.batching.tensor import hold, is_batched
from abreast_engine.torch_private.nests import tree_map
from abreast_engine.torch_private.transforms import in_custom_function, in_transform, is_transformed

_DIFFERENTIATES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook)


@contextlib.contextmanager
def admitted(level: Level, func: Any, args: Arguments, kwargs: Keywords) -> Iterator[Any]:
    """The arguments of a call, with the transforms' tensors held."""
    if in_transform() or func in _DIFFERENTIATES:
        level.run_alone("torch.func", "gradients are taken both inside and outside this vmap")
    if in_custom_function():
        functions.check_forward(level, args)

    def held(arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(held, arg))
        return hold(arg, level) if isinstance(arg, Tensor) and is_transformed(arg) else arg

    level.admitted += 1
    try:
        yield held(args), {name: held(value) for name, value in kwargs.items()}
    finally:
        level.admitted -= 1


def all_held(level: Level, args: Arguments, kwargs: Keywords) -> bool:
    tensors = tensors_in([args, list(kwargs.values())])
    return all(tensor.held is not None for tensor in tensors if is_batched(tensor, level))


def serve_held(level: Level, facts: Facts, args: Arguments, kwargs: Keywords) -> Any:
    """Runs an op once, for all examples."""
    fresh = not (facts.view or facts.composite)
    for tensor in () if fresh else tensors_in(args):
        if is_batched(tensor, level):
            tensor.views = [weakref.ref(tensor)]  # a held view is not linked to its base, so rule out a write
    args, kwargs = tree_map(lambda leaf: leaf.held if is_batched(leaf, level) else leaf, (args, kwargs))
    with level.outside():
        result = facts.op(*args, **kwargs)
    return tree_map(lambda leaf: hold(leaf, level, fresh) if isinstance(leaf, Tensor) else leaf, result)
