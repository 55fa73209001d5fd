"""Indexing by tensors. An example's indices only ever reach its own elements."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from abreast_engine.rules.dims import (
    as_rows,
    example_numbers,
    fold,
    folded_index,
    pad_rank,
    to_front,
    wrap_dim,
)
from abreast_engine.rules.table import Call, batches, decomposes, require

aten = torch.ops.aten


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class _Subscript(NamedTuple):
    """What stands between the brackets, for one example."""

    indices: list[Tensor | None]  # batched ones padded to [B, *shape], where shape has `rank` dims
    first: int  # how many plain slices come before the first tensor
    rank: int  # of the tensors, broadcast together
    adjacent: bool  # no slice separates the tensors
    out_rank: int

    @property
    def place(self) -> int:
        """Where the tensors' dims go in the result."""
        return self.first if self.adjacent else 0


def _subscript(call: Call) -> _Subscript | None:
    indices = call["indices"]
    pairs = list(zip(indices, call.batched.get("indices", [False] * len(indices)), strict=True))
    used = [i for i, index in enumerate(indices) if index is not None]
    if not used or any(_is_mask(index) and (batched or not index.dim()) for index, batched in pairs):
        return None
    rank = max(
        1 if _is_mask(index) else index.dim() - batched for index, batched in pairs if index is not None
    )
    consumed = sum(indices[i].dim() if _is_mask(indices[i]) else 1 for i in used)
    if consumed + len(indices) - len(used) > call.rank("self"):
        return None
    padded = [pad_rank(index, rank) if batched else index for index, batched in pairs]
    adjacent = used[-1] - used[0] < len(used)
    return _Subscript(padded, used[0], rank, adjacent, call.rank("self") - consumed + rank)


def _own_elements(x: Tensor, subscript: _Subscript) -> tuple[Tensor, list[Tensor | None]]:
    """Indexes the batch dim too, beside the first tensor, so that the result has the batch at `place`."""
    indices, first = subscript.indices, subscript.first
    numbers = example_numbers(x.shape[0], subscript.rank, x)
    return x.movedim(0, first) if first else x, [*indices[:first], numbers, *indices[first:]]


@batches("_unsafe_index index.Tensor")
def index(call: Call) -> Any:
    x, subscript = call["self"], _subscript(call)
    if subscript is None:
        return NotImplemented
    if call.only("self"):
        out = aten.index.Tensor(x, [None, *subscript.indices])
        return out if subscript.adjacent else to_front(out, subscript.rank)
    if call.only("indices"):
        return to_front(aten.index.Tensor(x, subscript.indices), subscript.place)
    return to_front(aten.index.Tensor(*_own_elements(x, subscript)), subscript.place)


@batches("_unsafe_index_put index_put", in_place=False)
@batches("_index_put_impl_ index_put_", in_place=True)
def index_put(call: Call, in_place: bool) -> Any:
    subscript, values = _subscript(call), call["values"]
    if (
        subscript is None
        or call.rank("values") > subscript.out_rank
        or (in_place and "self" not in call.batched)
    ):
        return NotImplemented
    if call.rank("values") or "values" in call.batched:
        values = pad_rank(call.stacked("values"), subscript.out_rank).movedim(0, subscript.place)
    x, indices = _own_elements(call.stacked("self"), subscript)
    put = aten.index_put_ if in_place else aten.index_put
    return to_front(put.default(x, indices, values, call["accumulate"]), subscript.first)


@decomposes("_unsafe_index_put index_put")
def put_where(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """`x[..., mask] = values` needs no count of the mask if every selected place gets the same values."""
    *slices, mask = indices
    if (
        mask is None
        or mask.dtype != torch.bool
        or not mask.dim()
        or any(index is not None for index in slices)
    ):
        return NotImplemented
    start, end = len(slices), len(slices) + mask.dim()
    after = x.dim() - end
    same_everywhere = all(n == 1 for n in values.shape[: max(values.dim() - after, 0)])
    if mask.shape != x.shape[start:end] or values.dtype != x.dtype or not same_everywhere:
        return NotImplemented
    if values.dim() > start + 1 + after:
        return NotImplemented
    values = values.to(x.device).expand(x.shape)
    return torch.where(mask.reshape(*mask.shape, *[1] * after), x + values if accumulate else values, x)


@batches("index_add index_copy index_fill.int_Scalar index_reduce index_select")
def by_index_vector(call: Call) -> Any:
    """One vector of indices along `dim`. If it is batched, the batch is folded into it and into `dim`."""
    rank = call.rank("self")
    dim = wrap_dim(call["dim"], rank)
    if call.rank("index") > 1 or ("source" in call.arguments and bool(call.rank("source")) != bool(rank)):
        return NotImplemented
    if call.op is aten.index_select.default and call.only("index") and rank:
        return call.unfolded(call.run(index=call["index"].flatten()), dim)
    stacked = {name: call.stacked(name) for name in call.tensors() if name != "index"}
    tensors = {name: as_rows(x) if x.dim() == 1 else x for name, x in stacked.items()}
    if "index" in call.batched:
        index, length = as_rows(call["index"]), tensors["self"].shape[dim + 1]
        if call.op is aten.index_fill.int_Scalar:  # the only one that counts from the end
            index = torch.where(index < 0, index + length, index)
        folded = {name: fold(x, dim) for name, x in tensors.items()}
        out = call.unfolded(call.run(**folded, index=fold(folded_index(index, length)), dim=dim), dim)
    else:
        out = call.run(**tensors, dim=dim + 1)
    return out if rank else out.reshape(call.size)


@decomposes("index_fill.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    dim = wrap_dim(dim, x.dim())
    shape = [n if i == dim else 1 for i, n in enumerate(x.shape)]
    return x.masked_fill(index.new_zeros(shape, dtype=torch.bool).index_fill(dim, index, True), value)


@decomposes("one_hot.default")
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own skips the range check for a tensor subclass."""
    if tensor.dtype != torch.long:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    if num_classes <= 0 and not tensor.numel():
        raise RuntimeError("Can not infer total number of classes from empty tensor.")
    require(tensor >= 0, "Class values must be non-negative.")
    count = cast(int, tensor.max().item()) + 1 if num_classes == -1 else num_classes
    require(tensor < count, "Class values must be smaller than num_classes.")
    return (tensor.unsqueeze(-1) == torch.arange(count, device=tensor.device)).long().contiguous()


@decomposes("take")
def take(x: Tensor, index: Tensor) -> Any:
    return aten.index.Tensor(x.reshape(-1), [index]) if index.dtype == torch.long else NotImplemented


@decomposes("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    if index.dtype != torch.long or index.numel() != source.numel():
        return NotImplemented
    return x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).view(x.shape)
