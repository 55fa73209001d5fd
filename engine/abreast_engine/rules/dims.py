"""The moves that rules make on a batch dim. Sizes may be symbolic, so nothing here turns one into an int."""

import torch
from torch import Tensor


def to_front(x: Tensor, bdim: int) -> Tensor:
    return x.movedim(bdim, 0) if bdim else x


def wrap_dim(dim: int, rank: int) -> int:
    """An example's dim, counted from the front. The check keeps a wrong dim from landing on the batch."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return dim % rank


def pad_rank(x: Tensor, rank: int) -> Tensor:
    """[B, *shape] -> [B, 1, ..., 1, *shape], so that examples have `rank` dims and broadcast as alone."""
    for _ in range(rank + 1 - x.dim()):
        x = x.unsqueeze(1)
    return x


def fold(x: Tensor, dim: int = 0) -> Tensor:
    """[B, ..., n, ...] -> [..., B * n, ...], where n is the example's `dim`."""
    if x.dim() > 4 and x.stride(2) == 1 and x.stride(1) < x.stride(3) * x.shape[3]:
        x = (
            x.contiguous()
        )  # else image.permute(2, 0, 1)[None] would pass for channels-last, as alone it does not
    return (x.movedim(0, dim) if dim else x).flatten(dim, dim + 1)


def unfold(x: Tensor, size: int, dim: int = 0) -> Tensor:
    """[..., B * n, ...] -> [B, ..., n, ...]."""
    return to_front(x.unflatten(dim, (size, x.shape[dim] // size)), dim)


def formatted_like(out: Tensor, *inputs: Tensor) -> Tensor:
    """For results that are channels-last if the inputs are. Torch judges by rank, which a batch changes."""
    if all(x.dim() in (5, 6) and not x.is_contiguous() and x.movedim(2, -1).is_contiguous() for x in inputs):
        return out.movedim(2, -1).contiguous().movedim(-1, 2)
    return out.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """[B, *shape] -> [B, numel]."""
    return x.flatten(1) if x.dim() > 1 else x.unsqueeze(1)


def example_numbers(size: int, rank: int, like: Tensor) -> Tensor:
    """0, 1, ..., B - 1, as [B, 1, ..., 1] with `rank` ones."""
    return pad_rank(torch.arange(size, device=like.device), rank)


def folded_index(index: Tensor, length: int) -> Tensor:
    """Turns [B, ...] indices into a dim of `length` into indices into that dim with the batch folded in.

    One that is out of range stays so, for the op to refuse, instead of reaching a batch-mate's rows.
    """
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"Expected indices of dtype int32 or int64, but got {index.dtype}")
    size = index.shape[0]
    shifted = index + example_numbers(size, index.dim() - 1, index).to(index.dtype) * length
    return shifted.masked_fill((index < 0) | (index >= length), size * length)
