"""Searching, counting and compacting: ops whose work depends on values, though their shapes do not."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from abreast_engine.rules.dims import as_rows, wrap_dim
from abreast_engine.rules.pointwise import as_scalar_operand
from abreast_engine.rules.table import Call, batches, decomposes, require


@batches("searchsorted.Tensor")
def searchsorted(call: Call) -> Any:
    values, rank = call.stacked("self"), call.rank("sorted_sequence")
    if not rank or (rank > 1 and call.rank("self") != rank):
        return NotImplemented
    if not call.rank("self"):
        values = as_scalar_operand(values, [(values, 0), (call["sorted_sequence"], rank)])
    if rank == 1 and call.only("self"):
        return call.run(self=values.contiguous())
    tensors = {name: call.stacked(name) for name in call.tensors()}
    tensors["self"] = as_rows(values) if rank == 1 else values
    return call.run(**{name: x.contiguous() for name, x in tensors.items()}).view(values.shape)


def _as_tensor(value: Any, beside: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=torch.result_type(beside, value), device=beside.device)


@decomposes("searchsorted.Scalar")
def searchsorted_number(sequence: Tensor, value: Any, **options: Any) -> Tensor:
    return torch.searchsorted(sequence, _as_tensor(value, sequence), **options)


@decomposes("bucketize")
def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Any:
    return searchsorted_number(boundaries, x, **options) if boundaries.dim() == 1 else NotImplemented


@batches("isin.Tensor_Tensor isin.Tensor_Scalar")
def isin_shared(call: Call) -> Any:
    return (
        call.run(assume_unique=False) if call.only("elements") and call.rank("elements") else NotImplemented
    )


@decomposes("isin")
def isin(elements: Any, tests: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    elements, tests = _as_tensor(elements, tests), _as_tensor(tests, elements)
    found: Tensor = (elements.unsqueeze(-1) == tests.reshape(-1)).any(-1)
    return ~found if invert else found


@decomposes("nonzero_static")
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    counts = (x != 0).reshape(-1).cumsum(0)
    places = torch.searchsorted(counts, torch.arange(1, size + 1, device=x.device)).unsqueeze(1)
    steps = [max(math.prod(x.shape[i + 1 :]), 1) for i in range(x.dim())]
    columns = [places // step % max(n, 1) for step, n in zip(steps, x.shape, strict=True)]
    return torch.cat([places[:, :0], *columns], 1).masked_fill(places == x.numel(), fill_value)


@decomposes("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if repeats.dim() != 1 or repeats.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if output_size is None:  # the result's shape depends on it, so examples split where they differ
        output_size = cast(int, repeats.sum().item())
    require(
        (repeats >= 0).all() & (repeats.sum() == output_size),
        "repeats can not be negative, and must add up to output_size",
    )
    places = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


def _ordinals(mask: Tensor) -> Tensor:
    """1, 2, 3, ... where the mask is set, and 0 elsewhere."""
    return mask.reshape(-1).cumsum(0).view(mask.shape) * mask


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype != torch.bool or source.dtype != x.dtype:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    taken = torch.cat([source.new_zeros(1), source.reshape(-1)]).take(_ordinals(mask))
    return torch.where(mask, taken, x).contiguous()


@decomposes("masked_scatter_backward")
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    grad, mask = torch.broadcast_tensors(grad, mask)
    return grad.new_zeros(math.prod(sizes) + 1).put(_ordinals(mask), grad)[1:].view(sizes)


@batches("segment_reduce _segment_reduce_backward")
def segment_reduce(call: Call) -> Any:
    tensors = {name: call.stacked(name).contiguous() for name in call.tensors()}
    axis = wrap_dim(call["axis"], call.rank("data"))
    # The kernel may not check these, and would read on into the next example.
    ends = tensors["offsets"] if "offsets" in tensors else tensors["lengths"].cumsum(-1)
    require((ends >= 0) & (ends <= call.shape("data")[axis]), "segments must lie within the data")
    return call.run(**tensors, axis=axis + 1)


@decomposes("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Any:
    """A shared mask needs no split, and `index` is where that is decided."""
    if mask.dtype != torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return torch.ops.aten.index.Tensor(x.reshape(-1), [mask.reshape(-1)])


@decomposes("equal")
def equal(x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape and bool((x.reshape(-1) == other.reshape(-1)).all())


@decomposes("allclose")
def allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())
