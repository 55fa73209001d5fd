"""Ops that make, copy or fill a tensor. What is made from a batched tensor is batched, and so writable."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.dims import pad_rank
from abreast_engine.rules.table import Call, batches, decomposes
from abreast_engine.rules.views import span

_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


@batches("_to_copy clone empty_like fill.Scalar fill_.Scalar full_like ones_like zero zero_ zeros_like")
def like(call: Call) -> Any:
    rank = _CHANNELS_LAST_RANKS.get(call.arguments.get("memory_format", torch.preserve_format))
    if rank is None:
        return call.run()
    if rank != call.rank("self"):
        return NotImplemented
    return call.run(self=call["self"].movedim(2, -1), memory_format=torch.contiguous_format).movedim(-1, 2)


@batches("new_empty new_full new_ones new_zeros")
def new(call: Call) -> Any:
    return call.run(size=[call.size, *call["size"]])


@batches("new_empty_strided")
def new_strided(call: Call) -> Any:
    size, stride = call["size"], call["stride"]
    return call.run(size=[call.size, *size], stride=[span(size, stride), *stride])


@batches("copy_ copy")
def copy(call: Call) -> Any:
    rank = call.rank("self")
    if call.rank("src") > rank or (call.op is torch.ops.aten.copy_.default and "self" not in call.batched):
        return NotImplemented
    source = pad_rank(call["src"], rank) if "src" in call.batched else call["src"]
    return call.run(self=call["self"] if "self" in call.batched else call.stacked("self").clone(), src=source)


@decomposes("fill_.Tensor")
def fill_in_place(x: Tensor, value: Tensor) -> Any:
    return NotImplemented if value.dim() else x.copy_(value)


@decomposes("fill.Tensor")
def fill(x: Tensor, value: Tensor) -> Any:
    return NotImplemented if value.dim() else torch.ops.aten.copy(x, value)


@batches("_assert_async")
def assert_all(call: Call) -> Any:
    x = call["self"]
    return call.run(self=x.all()) if all(n == 1 for n in x.shape[1:]) else NotImplemented


@batches("_assert_tensor_metadata")
def assert_metadata(call: Call) -> Any:
    return call.run(size=None if call["size"] is None else [call.size, *call["size"]], stride=None)


@decomposes("is_same_size")
def is_same_size(x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape
