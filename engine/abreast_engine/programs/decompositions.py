"""Which ops a recording keeps whole, and what it records in place of the others."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.op_facts import facts_of
from abreast_engine.programs import recurrent
from abreast_engine.rules.table import ops, require
from abreast_engine.torch_private.decompositions import torch_decomposition
from abreast_engine.torch_private.ops import Op

aten = torch.ops.aten


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any) -> Any:
    """With fixed statistics, a scale and a shift, which fold into the convolution before them."""
    if training or x.dtype not in (torch.float32, torch.float64):
        general = torch_decomposition(aten.native_batch_norm.default)
        return general(x, weight, bias, mean, var, training, *rest) if general else NotImplemented
    scale = (var + rest[1]).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    channels = (-1,) + (1,) * (x.dim() - 2)
    return x * scale.reshape(channels) + shift.reshape(channels), x.new_zeros(0), x.new_zeros(0)


def _any_batch_norm(*args: Any) -> Any:
    return aten.native_batch_norm.default(*args[:8])[0]


def _one_hot(x: Tensor, num_classes: Any = -1) -> Any:
    """torch leaves its range check out when it is traced."""
    if x.dtype is not torch.int64:
        return NotImplemented
    classes = int(x.max()) + 1 if num_classes == -1 else num_classes
    require((x >= 0) & (x < classes), "class values must be between 0 and num_classes")
    return (x.unsqueeze(-1) == torch.arange(classes, device=x.device)).long()


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def _is_nonzero(x: Tensor) -> bool:
    return bool(x.ne(0).reshape(()).item())


_OWN: dict[Op, Callable[..., Any] | None] = {
    aten.batch_norm.default: _any_batch_norm,
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: lambda x, weight, bias, *rest: _batch_norm(
        x, weight, bias, None, None, *rest
    ),
    aten._efficientzerotensor.default: aten.zeros.default,
    **recurrent.DECOMPOSITIONS,
    aten.one_hot.default: _one_hot,
    aten.equal.default: _equal,
    aten.allclose.default: lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
    aten.is_nonzero.default: _is_nonzero,
    # Their kernels trust their arguments; their parts do not.
    **{
        op: torch_decomposition(op)
        for op in ops("""
            _log_softmax_backward_data _softmax_backward_data _weight_norm_interface nll_loss2d_forward
            nll_loss_forward soft_margin_loss
        """)
    },
}


@functools.cache
def decomposition_of(op: Op) -> Callable[..., Any] | None:
    """Allowed composites stay whole: they are the same on every device, and easy to tune."""
    facts = facts_of(op)
    if op in _OWN or facts.entry.allowed:
        return _OWN.get(op)
    if facts.composite:
        return op.decompose
    return None if facts.entry.rule or facts.written else facts.entry.decomposition
