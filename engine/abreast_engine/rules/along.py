"""Ops that work along dims that the caller names: reductions, scans, sorts, gathers and the like."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.dims import as_rows, formatted_like, wrap_dim
from abreast_engine.rules.table import Call, batches, decomposes

aten = torch.ops.aten

_DIM_PARAMETERS = frozenset({"dim", "dims", "dim0", "dim1", "dim2", "dimension"})


def shifted_dims(call: Call, rank: int) -> dict[str, Any]:
    """The call's dim arguments, moved past the batch dim."""
    shifted: dict[str, Any] = {}
    for name in _DIM_PARAMETERS.intersection(call.parameters.names):
        dim = call[name]
        shifted[name] = (
            wrap_dim(dim, rank) + 1 if type(dim) is int else [wrap_dim(each, rank) + 1 for each in dim]
        )
    return shifted


def each_output(out: Any, change: Any) -> Any:
    return change(out) if isinstance(out, Tensor) else tuple(map(change, out))


@batches("""
    _log_softmax _log_softmax_backward_data _logcumsumexp _safe_softmax _softmax _softmax_backward_data
    cummax cummin cumprod cumsum flip kthvalue logcumsumexp median.dim mode nanmedian.dim
    max.dim min.dim scatter scatter_add scatter_reduce sort squeeze.dim squeeze.dims topk transpose.int
""")
@batches("gather", shaped_like="index")
def along(call: Call, shaped_like: str | None = None) -> Any:
    """These ops take a 0-d tensor as if it had one element, so a batch of them goes in as [B, 1]."""
    names = call.tensors()
    tensors = {name: call.stacked(name) if call.rank(name) else as_rows(call.stacked(name)) for name in names}
    out = call.run(**tensors, **shifted_dims(call, call.rank(names[0])))
    if call.rank(shaped_like or names[0]):
        return out
    return each_output(out, lambda x: x.squeeze(-1) if x.dim() == 2 else x)


@batches("""
    _fft_c2c _fft_c2r _fft_r2c diagonal diagonal_scatter glu glu_backward linalg_cross select.int
    select_scatter slice.Tensor slice_scatter split.Tensor split_with_sizes unbind.int unsafe_split
    unsafe_split_with_sizes
""")
@batches("diag_embed unsqueeze", new_dims=1)
def along_existing(call: Call, new_dims: int = 0) -> Any:
    """These refuse a dim of a 0-d tensor, as they refuse dim 1 of a batch of them."""
    names = call.tensors()
    dims = shifted_dims(call, call.rank(names[0]) + new_dims)
    return call.run(**{name: call.stacked(name) for name in names}, **dims)


@batches("""
    all.dim amax amin aminmax any.dim argmax argmin count_nonzero.dim_IntList hash_tensor linalg__powsum
    linalg_vector_norm mean.dim nansum norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype prod.dim_int
    std.correction std_mean.correction sum.dim_IntList var.correction var_mean.correction
""")
@batches("all.dims any.dims", empty_means_all=False)
def reduction(call: Call, empty_means_all: bool = True) -> Any:
    dim, rank = call["dim"], call.rank("self")
    if dim is None or (dim == [] and empty_means_all):
        if "dim" in call.parameters.lists:
            call.arguments["dim"] = list(range(max(rank, 1)))
        else:  # the op takes one dim at most, so each example becomes one row
            out = call.run(self=as_rows(call["self"]), dim=1, keepdim=False)
            return each_output(out, lambda x: x.reshape(call.size, *[1] * rank)) if call["keepdim"] else out
    return along(call)


@batches("logsumexp")
def logsumexp(call: Call) -> Any:
    refused = call.rank("self") and call["self"].numel() and not call["dim"] and not call["keepdim"]
    return NotImplemented if refused else reduction(call)


@batches("sum.default", by=aten.sum.dim_IntList)
@batches("mean.default", by=aten.mean.dim)
@batches("prod.default", by=aten.prod.dim_int)
@batches("max.default", by=aten.amax.default)
@batches("min.default", by=aten.amin.default)
@batches("all.default _is_all_true", by=aten.all.dim)
@batches("any.default _is_any_true", by=aten.any.dim)
def whole_reduction(call: Call, by: Any) -> Any:
    """An overload that has no `dim`, by one that has."""
    x = call.arguments.pop("self")
    if by in (aten.sum.dim_IntList, aten.mean.dim) and x.dim() > 1:  # spares a copy of a strided input
        return by(x, list(range(1, x.dim())), **call.arguments)
    return by(as_rows(x), 1, **call.arguments)


@batches("median.default", by=torch.median)
@batches("nanmedian.default", by=torch.nanmedian)
def whole_median(call: Call, by: Any) -> Any:
    rows = as_rows(call["self"])
    return by(rows, 1).values if rows.shape[1] else by(rows).expand(call.size).clone()


@decomposes("count_nonzero.default")
def count_nonzero(x: Tensor, dim: int | None = None) -> Any:
    return aten.count_nonzero.dim_IntList(x, [] if dim is None else [dim])


@batches("roll")
def roll(call: Call) -> Any:
    x = call["self"]
    if not call["dims"]:
        return call.run(self=as_rows(x), dims=[1]).reshape(x.shape)
    return formatted_like(along_existing(call), x)


@batches("cat", new_dims=0)
@batches("stack", new_dims=1)
def join(call: Call, new_dims: int) -> Any:
    pairs = zip(call["tensors"], call.batched["tensors"], strict=True)
    tensors = [x if batched else x.expand(call.size, *x.shape) for x, batched in pairs]
    widest = max(tensors, key=lambda x: x.dim())
    dim = wrap_dim(call["dim"], widest.dim() - 1 + new_dims) + 1
    if not new_dims and widest.dim() > 2:  # cat skips tensors of shape [0], but for their dtype
        tensors = [x.flatten() if x.dim() == 2 and x.shape[1] == 0 else x for x in tensors]
    out = call.op(tensors, dim)
    return out.contiguous() if new_dims else formatted_like(out, *tensors)
