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


@decomposes("searchsorted")
def searchsorted_plainly(sequence: Tensor, value: Any, *, sorter: Any = None, **options: Any) -> Any:
    """Without a Python number to look for, or a sorter."""
    if (sorter is None and isinstance(value, Tensor)) or (
        sorter is not None and sorter.shape != sequence.shape
    ):
        return NotImplemented
    sequence = sequence if sorter is None else sequence.gather(-1, sorter)
    return torch.searchsorted(sequence, _as_tensor(value, sequence), **options)


@decomposes("bucketize")
def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Any:
    if boundaries.dim() != 1:
        return NotImplemented
    return torch.searchsorted(boundaries, _as_tensor(x, boundaries), **options)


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
    return torch.where(mask, torch.cat([source.new_zeros(1), source.reshape(-1)]).take(_ordinals(mask)), x)


@decomposes("masked_scatter_backward")
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    grad, mask = torch.broadcast_tensors(grad, mask)
    return grad.new_zeros(math.prod(sizes) + 1).put(_ordinals(mask), grad)[1:].view(sizes)


_SEGMENT_STARTS = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


@decomposes("segment_reduce")
def segment_reduce(
    data: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0, **options: Any
) -> Any:
    given, initial = lengths if offsets is None else offsets, options.get("initial")
    if given is None or reduce not in _SEGMENT_STARTS or wrap_dim(axis, data.dim()) != given.dim() - 1:
        return NotImplemented
    axis, length = given.dim() - 1, data.shape[axis]
    if given.shape[:-1] != data.shape[:axis] or not data.is_floating_point():
        return NotImplemented
    if offsets is None:
        offsets = torch.constant_pad_nd(lengths.cumsum(-1), (1, 0))
        if not options.get("unsafe"):
            require(
                (lengths >= 0) & (offsets[..., -1:] == length), "lengths must add up to the size of the data"
            )
    places = torch.arange(length, device=data.device).expand(*given.shape[:-1], length)
    # Elements before the first segment or after the last go in two more segments, which are dropped.
    segments = torch.searchsorted(offsets.contiguous(), places.contiguous(), right=True)
    inner = (..., *[None] * (data.dim() - axis - 1))
    shape = [offsets.shape[-1] + 1 if i == axis else n for i, n in enumerate(data.shape)]
    out = data.new_full(shape, _SEGMENT_STARTS[reduce] if initial is None else initial)
    how = {"mean": "sum", "max": "amax", "min": "amin"}.get(reduce, reduce)
    out = out.scatter_reduce(axis, segments[inner].expand(data.shape), data, how).narrow(
        axis, 1, shape[axis] - 2
    )
    return out / offsets.diff()[inner].clamp(min=int(initial is not None)) if reduce == "mean" else out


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
