"""Convolutions. Shared weights see a larger N; weights that differ by example become more groups."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.table import Call, batches, decomposes


@batches("_convolution.default convolution")
def convolution(call: Call) -> Any:
    if call.only("input"):  # [B * N, C, ...]
        return call.unfolded(call.run(**call.folded(input=0)))
    if call.only("weight", "bias") and call["groups"] == 1:  # B * O output channels
        return call.unfolded(call.run(**call.folded(weight=int(call["transposed"]), bias=0)), 1)
    grouped = call.folded(input=1, weight=0, bias=0)  # [N, B * C, ...]
    return call.unfolded(call.run(**grouped, groups=call.size * call["groups"]), 1)


def _is_one_by_one(call: Call) -> bool:
    kernel = call.shape("weight")[2:]
    plain = call["groups"] == 1 and not call["transposed"] and not any(call["padding"])
    return plain and len(call["stride"]) == len(kernel) and all(n == 1 for n in kernel)


@batches("convolution_backward")
def convolution_backward(call: Call) -> Any:
    """Each gradient reads only the shape of the argument that it is for, so a placeholder stands in."""
    wants_input, wants_weight, wants_bias = call["output_mask"]
    size, grad = call.size, call.stacked("grad_output")
    groups = size * call["groups"]
    d_input = d_weight = d_bias = None

    def placeholder(name: str, dim: int) -> Tensor:
        shape = [size * n if i == dim else n for i, n in enumerate(call.shape(name))]
        return grad.new_empty(shape)

    def gradient(which: int, **changes: Any) -> Any:
        return call.run(**changes, bias_sizes=None, output_mask=[i == which for i in range(3)])[which]

    if wants_input and "weight" in call.batched:
        grouped = call.folded(grad_output=1, weight=0)
        d_input = call.unfolded(gradient(0, **grouped, input=placeholder("input", 1), groups=groups), 1)
    elif wants_input:
        d_input = call.unfolded(gradient(0, **call.folded(grad_output=0), input=placeholder("input", 0)))
    if wants_weight and _is_one_by_one(
        call
    ):  # [B, O, N * ...] @ [B, N * ..., C]: about twice as fast as groups
        steps: Any = (..., *(slice(None, None, step) for step in call["stride"]))
        x = call.stacked("input")[steps]
        products = grad.transpose(1, 2).flatten(2) @ x.transpose(1, 2).flatten(2).mT
        d_weight = products.view(size, *call.shape("weight"))
    elif wants_weight:
        grouped = call.folded(grad_output=1, input=1)
        d_weight = call.unfolded(gradient(1, **grouped, weight=placeholder("weight", 0), groups=groups))
    if wants_bias:
        d_bias = grad.sum([1, *range(3, grad.dim())])
    return d_input, d_weight, d_bias


@batches("cudnn_convolution cudnn_convolution_relu cudnn_convolution_transpose mkldnn_convolution")
def backend_convolution(call: Call) -> Any:
    return call.unfolded(call.run(**call.folded(self=0))) if call.only("self") else NotImplemented


@decomposes("conv_tbc")
def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    return torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1)
