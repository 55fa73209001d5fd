"""Ops that give a tensor another shape. Those that alias for one example alias for the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast_engine.errors import VmapError, user_line
from abreast_engine.rules.along import along_existing
from abreast_engine.rules.dims import pad_rank, wrap_dim
from abreast_engine.rules.table import Call, batches, decomposes

aten = torch.ops.aten


@batches("_conj _neg_view _lazy_clone alias detach lift_fresh lift_fresh_copy view_as_real")
def same_call(call: Call) -> Any:
    return call.op(call["self"])


@batches("view_as_complex view.dtype")
def reinterpret(call: Call) -> Any:
    x = call["self"]
    if call.rank("self") == 0 and ("dtype" not in call.arguments or call["dtype"].itemsize != x.itemsize):
        raise RuntimeError("A 0-d tensor cannot be viewed as a dtype of another size")
    return call.run()


@batches("view.default", by=aten.view.default)
@batches("reshape.default _reshape_alias _unsafe_view", by=aten.reshape.default)
def reshape(call: Call, by: Any) -> Any:
    return by(call["self"], [call.size, *call[call.parameters.names[1]]])


@batches("expand")
def expand(call: Call) -> Any:
    size = call["size"]
    new = len(size) - call.rank("self")
    if any(type(n) is int and n < 0 for n in size[: max(new, 0)]):
        raise RuntimeError("The expanded size of the tensor (-1) isn't allowed in a leading, new dimension")
    return call.op(pad_rank(call["self"], len(size)), [call.size, *size])


@batches("repeat")
def repeat(call: Call) -> Any:
    return call.op(pad_rank(call["self"], len(call["repeats"])), [1, *call["repeats"]])


@batches("permute")
def permute(call: Call) -> Any:
    rank = call.rank("self")
    return call.op(call["self"], [0, *(wrap_dim(dim, rank) + 1 for dim in call["dims"])])


@batches("t")
def transpose_matrix(call: Call) -> Any:
    x, rank = call["self"], call.rank("self")
    if rank > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {rank}D")
    return x.transpose(1, 2) if rank == 2 else aten.alias.default(x)


@batches("squeeze.default")
def squeeze(call: Call) -> Any:
    return aten.squeeze.dims(call["self"], list(range(1, call["self"].dim())))


@batches("unfold")
def windows(call: Call) -> Any:
    if call.rank("self"):
        return along_existing(call)
    return call.run(self=call["self"].unsqueeze(1), dimension=wrap_dim(call["dimension"], 0) + 1).select(1, 0)


@batches("diagonal_backward select_backward slice_backward")
def view_backward(call: Call) -> Any:
    sizes = call["input_sizes"]
    dims = {name: wrap_dim(call[name], len(sizes)) + 1 for name in call.arguments if name.startswith("dim")}
    return call.run(input_sizes=[call.size, *sizes], **dims)


def span(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of storage lie between a tensor's first and last, inclusive."""
    return 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))


@batches("as_strided")
def as_strided(call: Call) -> Any:
    """Each example takes the same view of its own stretch of storage; the offset is the first example's."""
    x, size, stride = call["self"], call["size"], call["stride"]
    start = x.storage_offset()
    offset = start if call["storage_offset"] is None else call["storage_offset"]
    own, wanted = span(x.shape[1:], x.stride()[1:]), span(size, stride)
    interleaved = call.size > 1 and 0 < x.stride(0) < own
    # Between interleaved examples, only a view made of whole steps along the example's one run is its own.
    step = min((s for n, s in zip(x.shape[1:], x.stride()[1:], strict=True) if n > 1), default=1)
    aligned = step >= call.size * x.stride(0) and all(s % step == 0 for s in (offset - start, *stride))
    if wanted and (offset < start or offset + wanted > start + own or (interleaved and not aligned)):
        raise VmapError(
            f"as_strided at {user_line()} reaches storage that may belong to other examples. "
            "Call .clone() on the tensor first, or use views such as unfold and diagonal."
        )
    return call.op(x, [call.size, *size], [x.stride(0), *stride], offset)


@decomposes("as_strided_scatter")
def as_strided_scatter(x: Tensor, source: Tensor, *view: Any) -> Any:
    if not x.is_contiguous() or x.storage_offset():
        return NotImplemented
    places = torch.arange(x.numel(), device=x.device).as_strided(*view)
    return x.flatten().index_put((places,), source).view(x.shape)


def _copy_of(view: Any) -> Any:
    def copy(*args: Any, **kwargs: Any) -> Any:
        out = view(*args, **kwargs)
        if isinstance(out, Tensor):
            return out.clone(memory_format=torch.contiguous_format)
        return [part.clone(memory_format=torch.contiguous_format) for part in out]

    return copy


for _name in """
    _conj _neg_view alias as_strided detach diagonal expand narrow permute select slice split split_with_sizes
    squeeze t transpose unbind unfold unsqueeze view_as_complex view_as_real
""".split():  # noqa: SIM905
    decomposes(f"{_name}_copy")(_copy_of(getattr(aten, _name)))
decomposes("view_copy.default _reshape_copy")(_copy_of(aten.reshape))
decomposes("view_copy.dtype")(_copy_of(aten.view.dtype))
