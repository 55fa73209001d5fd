"""The dims along which ops treat each position by itself. Examples may be concatenated along such a dim.

Each function takes a dim of the output, the output and the op's arguments, of which it reads only shapes. It
gives the dim of each argument that lines up with that dim, or None if the op mixes positions along it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from abreast_engine.registry import ENTRIES, Positions, entry
from abreast_engine.rules.pointwise import pointwise
from abreast_engine.rules.table import ops
from abreast_engine.torch_private.decompositions import parameters
from abreast_engine.torch_private.ops import Op

Dims = tuple[Any, ...] | None


def pointwise_ops() -> list[Op]:
    return [op for op, known in ENTRIES.items() if getattr(known.rule, "func", None) is pointwise]


def _of(names: str) -> Callable[[Positions], Positions]:
    def register(positions: Positions) -> Positions:
        for op in ops(names):
            entry(op).positions = positions
        return positions

    return register


@_of("_to_copy clone expand masked_fill clamp.Tensor full_like ones_like zeros_like")
def broadcasting(dim: int, out: Any, *args: Any, **kwargs: Any) -> Dims:
    from_end = out.ndim - dim
    return tuple(x.ndim - from_end if getattr(x, "ndim", 0) >= from_end else None for x in args)


@_of("reshape.default")
def reshape(dim: int, out: Any, x: Any, shape: Any) -> Dims:
    """A dim survives if as many elements lie before it as did."""
    for source, size in enumerate(x.shape):
        before = (*x.shape[:source], *out.shape[:dim])
        if size == out.shape[dim] and all(isinstance(each, int) for each in before):
            return (source,) if math.prod(x.shape[:source]) == math.prod(out.shape[:dim]) else None
    return None


@_of("permute")
def permute(dim: int, out: Any, x: Any, dims: list[int]) -> Dims:
    return (dims[dim] % x.ndim,)


@_of("t transpose.int")
def transpose(dim: int, out: Any, x: Any, a: int = 0, b: int = -1) -> Dims:
    a, b = a % x.ndim, b % x.ndim
    return ({a: b, b: a}.get(dim, dim),)


@_of("linear.default")
def linear(dim: int, out: Any, x: Any, weight: Any, bias: Any = None) -> Dims:
    return (dim,) if dim < x.ndim - 1 and (bias is None or bias.ndim == 1) else None


@_of("matmul.default mm.default mv")
def matmul(dim: int, out: Any, a: Any, b: Any) -> Dims:
    return (dim,) if dim < a.ndim - 1 and b.ndim <= 2 else None


@_of("layer_norm.default native_layer_norm")
def layer_norm(dim: int, out: Any, x: Any, shape: list[Any], *args: Any, **kwargs: Any) -> Dims:
    return (dim,) if dim < x.ndim - len(shape) else None


@_of("embedding")
def embedding(dim: int, out: Any, table: Any, indices: Any, *args: Any, **kwargs: Any) -> Dims:
    return (None, dim) if dim < indices.ndim else None


@_of("constant_pad_nd")
def pad(dim: int, out: Any, x: Any, widths: list[Any], *args: Any) -> Dims:
    return (dim,) if dim < x.ndim - len(widths) // 2 else None


@_of("stack")
def stack(dim: int, out: Any, tensors: list[Any], new: int = 0) -> Dims:
    new %= out.ndim
    return None if dim == new else ([dim - (dim > new)] * len(tensors),)


def along_other_dims(op: Op, dim: int, out: Any, /, *args: Any, **kwargs: Any) -> Dims:
    """For an op that works along the dims that it is given, and keeps or drops those."""
    schema = parameters(op)
    named = schema.defaults | dict(zip(schema.names, args, strict=False)) | kwargs
    given = named.get("dim", named.get("dims"))
    tensors = args[0] if isinstance(args[0], list) else args[:1]
    rank = tensors[0].ndim
    if given in (None, []) or not rank or any(x.ndim != rank for x in tensors):
        return None
    worked = {each % rank for each in (given if isinstance(given, list) else [given])}
    source = dim if out.ndim == rank else [each for each in range(rank) if each not in worked][dim]
    if source in worked:
        return None
    return ([source] * len(tensors) if isinstance(args[0], list) else source,)


for _op in pointwise_ops():
    entry(_op).positions = broadcasting
for _op in ops("""
    _log_softmax _safe_softmax _softmax all amax amin any argmax argmin cat cumprod cumsum flip glu
    index_select linalg_vector_norm logsumexp max.dim mean min.dim prod roll select slice sort split
    split_with_sizes std std_mean sum topk unbind var var_mean
"""):
    entry(_op).positions = partial(along_other_dims, _op)
