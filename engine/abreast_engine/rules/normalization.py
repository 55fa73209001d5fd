"""Layer, group and batch norm. Where parameters or their gradients differ by example, so do channels."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.dims import fold, pad_rank
from abreast_engine.rules.table import Call, Shared, batches, decomposes, use_torch_decompositions

aten = torch.ops.aten


@batches("layer_norm.default rms_norm.default")
def whole_layer_norm(call: Call) -> Any:
    fits = len(call["normalized_shape"]) <= call.rank("input")
    return call.run() if fits and call.only("input") else NotImplemented


def _parameters_fit(call: Call, shape: tuple[int, ...]) -> bool:
    x, names = call["input"], call.tensors()[1:]
    # Only half-precision inputs may have parameters of another dtype.
    return all(
        call.shape(name) == shape and (call[name].dtype == x.dtype or x.itemsize == 2) for name in names
    )


def _scaled_and_shifted(call: Call, x: Tensor, after: tuple[int, ...]) -> Tensor:
    """Applies each example's own weight and bias, which `after` lines up with their dims of x."""
    out = x
    for name, apply in (("weight", torch.mul), ("bias", torch.add)):
        if call[name] is not None:
            parameter = call.stacked(name)
            out = apply(out, pad_rank(parameter.reshape(*parameter.shape, *after), x.dim() - 1))
    return out.to(x.dtype)


@batches("native_layer_norm")
def layer_norm(call: Call) -> Any:
    shape = tuple(call["normalized_shape"])
    if len(shape) > call.rank("input"):
        return NotImplemented
    if call.only("input"):
        return call.run()
    if not _parameters_fit(call, shape):
        return NotImplemented
    out, mean, rstd = call.run(input=call.stacked("input"), weight=None, bias=None)
    return _scaled_and_shifted(call, out, ()), mean, rstd


@batches("native_layer_norm_backward")
def layer_norm_backward(call: Call) -> Any:
    wants_input, wants_weight, wants_bias = call["output_mask"]
    grad, x, mean, rstd = (call.stacked(name) for name in ("grad_out", "input", "mean", "rstd"))
    shape, weight = call["normalized_shape"], call["weight"]
    d_input = d_weight = d_bias = None

    def summed(terms: Tensor, like: Tensor) -> Tensor:  # [B, ..., *shape] -> [B, *shape]
        return terms.unsqueeze(1).sum(list(range(1, terms.dim() + 1 - len(shape)))).to(like.dtype)

    if wants_weight:
        d_weight = summed((x - mean) * rstd * grad, weight)
    if wants_bias:
        d_bias = summed(grad, call["bias"])
    if wants_input:
        if "weight" in call.batched:
            grad, weight = grad * pad_rank(weight, x.dim() - 1), None
        statistics = mean.contiguous(), rstd.contiguous()
        d_input = call.op(grad, x, shape, *statistics, weight, None, [True, False, False])[0]
    return d_input, d_weight, d_bias


def _dense(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """These kernels trust their callers to pass contiguous tensors."""
    return {name: x.contiguous() for name, x in tensors.items()}


@batches("native_group_norm")
def group_norm(call: Call) -> Any:
    rows: dict[str, Any] = {**_dense(call.folded(input=0)), "N": call.size * call["N"]}
    if call.only("input"):
        return call.unfolded(call.run(**rows))
    if not _parameters_fit(call, (call["C"],)):
        return NotImplemented
    out, mean, rstd = call.unfolded(call.run(**rows, weight=None, bias=None))
    after = (1,) * (out.dim() - 3)
    out = _scaled_and_shifted(call, out, after)
    if call["weight"] is not None:  # the kernel scales x and the mean apart, so their infinities may cancel
        infinite = call.stacked("weight").isinf().unsqueeze(1)
        means = mean.detach().repeat_interleave(call["C"] // call["group"], 2)
        cancel = call.stacked("input").detach() * means.reshape(*means.shape, *after) >= 0
        out = out.masked_fill(cancel & infinite.reshape(*infinite.shape, *after), torch.nan)
    return out, mean, rstd


@batches("native_group_norm_backward")
def group_norm_backward(call: Call) -> Any:
    wide = _dense(call.folded(grad_out=1, input=1, mean=1, rstd=1, weight=0))
    return call.unfolded(call.run(**wide, C=call.size * call["C"], group=call.size * call["group"]), 1, 0, 0)


def _per_channel(call: Call) -> dict[str, Tensor]:
    """The call's tensors as those of one example with B * C channels."""
    dims = {name: int(call.rank(name) > 1) for name in call.tensors() if not name.startswith("reserve")}
    return {name: x if dims[name] else x.contiguous() for name, x in call.folded(**dims).items()}


@batches("batch_norm.default")
def whole_batch_norm(call: Call) -> Any:
    if call["training"] or not call.only("input") or call.rank("input") < 2:
        return NotImplemented
    return call.unfolded(call.run(input=fold(call["input"])))


@batches("""
    _batch_norm_no_update _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    native_batch_norm
""")
def batch_norm(call: Call) -> Any:
    training = call.arguments.get("training", False)
    if call.rank("input") < 2 or (training and call.arguments.get("running_mean") is not None):
        return NotImplemented
    if not training and call.only("input"):
        out, *saved = call.run(input=fold(call["input"]))
        return call.unfolded(out), *map(Shared, saved)
    out, mean, invstd, *reserve = call.run(**_per_channel(call))
    return *call.unfolded((out, mean, invstd), 1, 0, 0), *map(Shared, reserve)


@decomposes("_native_batch_norm_legit.default native_batch_norm")
def batch_norm_with_update(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """The statistics are updated by ordinary writes, which are checked and land as any others do."""
    if x.dim() < 2:
        return NotImplemented
    out = aten.native_batch_norm(x, weight, bias, None, None, training, momentum, eps)
    var, mean = torch.var_mean(x.detach().to(running_mean.dtype), [0, *range(2, x.dim())])
    running_mean.copy_(momentum * mean + (1 - momentum) * running_mean)
    running_var.copy_(momentum * var + (1 - momentum) * running_var)
    return out


@decomposes("cudnn_batch_norm")
def cudnn_batch_norm_with_update(x: Tensor, *rest: Any) -> Any:
    return *aten.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


@batches("native_batch_norm_backward")
def batch_norm_backward(call: Call) -> Any:
    return call.unfolded(call.run(**_per_channel(call)), 1, 0, 0)


decomposes("_weight_norm_interface_backward")(aten._weight_norm_differentiable_backward)
use_torch_decompositions("""
    _batch_norm_with_update _native_batch_norm_legit_functional _weight_norm_interface batch_norm_backward
    cudnn_batch_norm_backward
""")
