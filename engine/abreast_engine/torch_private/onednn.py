"""oneDNN's float32 kernels. They take prepacked weights, and can end with an activation or a sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_OPS: Any = torch.ops.mkldnn

Activation = tuple[str, str]  # oneDNN's name for it, and its variant
NO_ACTIVATION = ("none", "")


def available() -> bool:
    return bool(torch.backends.mkldnn.is_available() and hasattr(_OPS, "_reorder_linear_weight"))


def linear_call(x: Any, weight: Any, bias: Any) -> tuple[Any, tuple[Any, ...]]:
    """The op and its arguments, for a graph. The weight is in torch's own layout."""
    return _OPS._linear_pointwise.default, (x, weight, bias, "none", [], "")


def linear(weight: Tensor, bias: Tensor | None, activation: Activation, adds: bool) -> Callable[..., Tensor]:
    """If `adds`, it takes a second operand. oneDNN's own sum is no faster, and is slow to build."""
    packed = _OPS._reorder_linear_weight(weight.contiguous(), 256)
    unary, (name, variant) = _OPS._linear_pointwise.default._op, activation
    if adds:
        return lambda x, other: unary(x, packed, bias, name, [], variant).add_(other)
    return lambda x: unary(x, packed, bias, name, [], variant)


def convolution(
    weight: Tensor, bias: Tensor | None, activation: Activation, adds: bool, *options: Any
) -> Callable[..., Tensor]:
    """`options` are padding, stride, dilation and groups. The output is channels-last."""
    packed = _OPS._reorder_convolution_weight(weight.contiguous(memory_format=torch.channels_last), *options)
    unary, binary = _OPS._convolution_pointwise.default._op, _OPS._convolution_pointwise.binary._op
    name, variant = activation
    if adds:
        return lambda x, other: binary(x, other, packed, bias, *options, "add", None, None, [], None)
    return lambda x: unary(x, packed, bias, *options, name, [], variant)
