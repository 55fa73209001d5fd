"""Embeddings. Tables that differ by example are stacked into one, and the indices shifted to match."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.dims import fold, folded_index
from abreast_engine.rules.table import Call, batches, decomposes, require

_SUM, _MEAN, _MAX = range(3)


@batches("embedding")
def embedding(call: Call) -> Any:
    if call.only("indices"):
        if not call["scale_grad_by_freq"] or not call["weight"].requires_grad:
            return call.run()  # else an index would be counted across examples
    elif call.rank("weight") != 2:
        return NotImplemented
    indices = call.stacked("indices")
    rows = folded_index(indices, call.shape("weight")[0])
    out = call.run(weight=fold(call.stacked("weight")), indices=rows, padding_idx=-1)
    if call["padding_idx"] < 0 or not out.requires_grad:
        return out
    return torch.where((indices == call["padding_idx"]).unsqueeze(-1), out.detach(), out)


@batches("embedding_dense_backward")
def embedding_backward(call: Call) -> Any:
    grad, indices, count = call.stacked("grad_output"), call.stacked("indices"), call["num_weights"]
    if call["padding_idx"] >= 0:
        grad = grad.masked_fill((indices == call["padding_idx"]).unsqueeze(-1), 0)
    rows = folded_index(indices, count)
    return call.unfolded(
        call.run(grad_output=grad, indices=rows, num_weights=call.size * count, padding_idx=-1)
    )


@decomposes("embedding_renorm_")
def renorm_rows(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    used = indices.new_zeros(weight.shape[0], 1, dtype=torch.bool).index_fill(
        0, indices.flatten().long(), True
    )
    norms = torch.linalg.vector_norm(weight, norm_type, dim=1, keepdim=True)
    return weight.mul_(torch.where(used & (norms > max_norm), max_norm / (norms + 1e-7), 1))


def _bags(indices: Tensor, offsets: Tensor, count: int, padding_idx: int) -> tuple[Tensor, Tensor]:
    """Each index's bag, and each bag's size. Padding goes in one more bag, which callers drop."""
    places = torch.arange(indices.shape[0], device=indices.device)
    bags = (torch.searchsorted(offsets.contiguous(), places, right=True) - 1).masked_fill(
        indices == padding_idx, count
    )
    return bags, bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))


@decomposes("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    count = offsets.shape[0] - include_last_offset
    # The CPU kernel has its own way of counting frequencies.
    if indices.dim() != 1 or count < 0 or (scale_grad_by_freq and weight.requires_grad):
        return NotImplemented
    room = offsets.diff(append=offsets.new_full((1,), indices.shape[0]))
    require((offsets[:1] == 0) & (room >= 0), "offsets must rise from 0 and lie within the input")
    bags, sizes = _bags(indices, offsets, count, padding_idx)
    rows = torch.embedding(weight, indices, padding_idx, sparse=sparse)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    out, winners = rows.new_zeros(count + 1, rows.shape[1]), sizes
    if mode == _MAX:
        into = bags.unsqueeze(1).expand(rows.shape)
        # The kernel starts from a bag's first row and takes what is greater, which a later NaN is not.
        places = torch.arange(indices.shape[0], device=indices.device)
        firsts = torch.zeros_like(sizes).scatter_reduce(0, bags, places, "amin", include_self=False)
        rows = rows.masked_fill(rows.isnan() & (places != firsts[bags]).unsqueeze(1), -torch.inf)
        out = out.scatter_reduce(0, into, rows, "amax", include_self=False)
        candidates = torch.where((rows == out.gather(0, into)) | rows.isnan(), indices.long().unsqueeze(1), 0)
        winners = torch.zeros_like(out, dtype=torch.long).scatter_reduce(0, into, candidates, "amax")
    else:
        out = out.index_add(0, bags, rows)
        out = out / sizes.clamp(min=1).unsqueeze(1) if mode == _MEAN else out
    return out[:count], *(x.to(indices.dtype) for x in (bags, sizes[:count], winners[:count]))


@decomposes("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    winners: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Any:
    if sparse or scale_grad_by_freq:
        return NotImplemented
    bags, sizes = _bags(indices, offsets, grad.shape[0], padding_idx)
    table = grad.new_zeros(num_weights, grad.shape[1])
    if mode == _MAX:
        empty = sizes[:-1, None] == 0
        return table.scatter_add(0, winners.long().masked_fill(empty, 0), grad.masked_fill(empty, 0))
    grad = grad / sizes[:-1, None].clamp(min=1) if mode == _MEAN else grad
    rows = torch.constant_pad_nd(grad, (0, 0, 0, 1))[bags]
    return table.index_add(
        0, indices, rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    )


@decomposes("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    bags = _bags(indices, offsets, grad.shape[0], padding_idx)[0]
    return (torch.constant_pad_nd(grad, (0, 0, 0, 1))[bags] * weight[indices]).sum(1)
