"""The public `vmap`, and the checks on its arguments."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor

from abreast_engine.batching.arguments import Arguments
from abreast_engine.batching.level import Call, Fallback, Randomness
from abreast_engine.batching.merging import merged
from abreast_engine.batching.parts import Part, Runner
from abreast_engine.errors import VmapError
from abreast_engine.torch_private.dispatch import never_compiled
from abreast_engine.torch_private.nests import TreeSpec, spread, tree_flatten, tree_leaves, tree_unflatten


def vmap(
    fn: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
    fallback: Fallback = "loop",
) -> Callable[..., Any]:
    """Returns a function that gives `fn`'s result for each example of its arguments, stacked.

    Args:
        fn: Written for one example. It runs once for each path that the examples take through it.
        in_dims: The dim that counts each positional argument's examples, or None for one that they share.
            An int, or a nest like the arguments. Keyword arguments are shared.
        out_dims: Where that dim goes in each result, in the same form.
        randomness: Whether random ops are an "error", or give the examples the "same" or "different" numbers.
        chunk_size: The most examples to run at a time.
        fallback: What cannot be batched runs in a "loop" over the examples, or is an "error".
    """
    name = getattr(fn, "__name__", type(fn).__name__)
    if randomness not in get_args(Randomness):
        raise VmapError(f"Only allowed values for randomness are {get_args(Randomness)}. Got {randomness!r}.")
    if fallback not in get_args(Fallback):
        raise ValueError(f"Only allowed values for fallback are {get_args(Fallback)}. Got {fallback!r}.")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"vmap: chunk_size should be None or greater than 0. Got {chunk_size!r}.")

    @functools.wraps(fn, updated=())
    @never_compiled
    def batched(*args: Any, **kwargs: Any) -> Any:
        if type(out_dims) is not int and any(not isinstance(d, int | None) for d in tree_leaves(out_dims)):
            raise ValueError(
                f"vmap({name}, ..., out_dims={out_dims}): `out_dims` must be an int, None or a python "
                "collection of ints representing where in the outputs the vmapped dimension should appear."
            )
        leaves, structure = tree_flatten(args)
        try:
            dims = _dims(in_dims, leaves, structure)
            size = _batch_size(leaves, dims)
        except ValueError as error:
            raise ValueError(f"vmap({name}, in_dims={in_dims}, ...): {error}") from None
        runner = Runner(
            Call(size, randomness, fallback),
            lambda leaves: fn(*tree_unflatten(leaves, structure), **kwargs),
            Arguments(leaves, dims),
            chunk_size,
        )
        layouts = (x.layout for x, dim in zip(leaves, dims, strict=True) if dim is not None and x.is_nested)
        return merged(_parts(runner), size, out_dims, next(layouts, None), name)

    return batched


def _parts(runner: Runner) -> list[Part]:
    """All the parts; or else the error of the first example that fails, as a loop would raise it."""
    parts, error = [], None
    for part in runner:
        first = 0 if part.rows is None else int(part.rows[0])
        if part.error is None:
            parts.append(part)
        elif runner.last_wanted is None or first < runner.last_wanted:
            error, runner.last_wanted = part.error, first
    if error is not None:
        raise error
    return parts


def _dims(in_dims: Any, leaves: list[Any], structure: TreeSpec) -> list[int | None]:
    if not isinstance(in_dims, int | tuple):
        raise ValueError(
            "expected `in_dims` to be int or a (potentially nested) tuple matching the structure of inputs, "
            f"got: {type(in_dims)}."
        )
    if not leaves:
        raise ValueError("got no inputs. Pass at least one tensor, as a positional argument.")
    dims = [in_dims] * len(leaves) if isinstance(in_dims, int) else spread(in_dims, structure)
    if dims is None:
        raise ValueError(f"in_dims is not compatible with the structure of `inputs`, which is {structure}.")
    return [None if dim is None else _checked_dim(leaf, dim) for leaf, dim in zip(leaves, dims, strict=True)]


def _checked_dim(leaf: Any, dim: Any) -> int:
    if not isinstance(dim, int):
        raise ValueError(
            f"Got in_dim={dim} for an input but in_dim must be either an integer dimension or None."
        )
    if not isinstance(leaf, Tensor):
        raise ValueError(
            f"Got in_dim={dim} for an input but the input is of type {type(leaf)}. We cannot vmap over "
            "non-Tensor arguments, please use None as the respective in_dim."
        )
    if not -leaf.dim() <= dim < leaf.dim():
        raise ValueError(
            f"Got in_dim={dim} for some input, but that input is a Tensor of dimensionality {leaf.dim()} so "
            f"expected in_dim to satisfy -{leaf.dim()} <= in_dim < {leaf.dim()}."
        )
    if leaf.is_nested and dim % leaf.dim():
        raise ValueError(f"a nested tensor can only be vmapped over dim 0, got in_dim={dim}.")
    if leaf.is_nested and not leaf.size(0):
        raise ValueError("an empty nested tensor does not say what shape its examples have.")
    if leaf.layout != torch.strided and not leaf.is_nested:
        raise ValueError(f"a tensor of layout {leaf.layout} cannot be vmapped over. Call to_dense() on it.")
    return dim % leaf.dim()


def _batch_size(leaves: list[Any], dims: list[int | None]) -> int:
    sizes: list[int] = [leaf.size(dim) for leaf, dim in zip(leaves, dims, strict=True) if dim is not None]
    if not sizes:
        raise ValueError("Expected at least one Tensor to vmap over.")
    if any(size != sizes[0] for size in sizes[1:]):
        raise ValueError(
            f"Expected all tensors to have the same size in the mapped dimension, got sizes {sizes}."
        )
    return sizes[0]
