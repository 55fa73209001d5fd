"""Ops that work element by element, broadcasting and promoting their operands."""

import functools
from typing import Any

import torch
from torch import Tensor

from abreast_engine.registry import entry, register_rule
from abreast_engine.rules.dims import pad_rank, to_front
from abreast_engine.rules.table import Call, Shared, batches, decomposes, ops, require
from abreast_engine.torch_private.decompositions import aten_names, aten_ops
from abreast_engine.torch_private.ops import Op

_UNTAGGED = """
    __lshift__ __rshift__ _add_relu _conj_physical _prelu_kernel _prelu_kernel_backward complex elu_backward
    floor_divide hardshrink_backward hardsigmoid_backward hardswish hardswish_backward hardtanh_backward
    leaky_relu leaky_relu_backward polar rsub softplus_backward softshrink_backward
"""
_WRONGLY_TAGGED = {"clone", "equal", "masked_fill"}  # these have more to them than their elements
_SCALES = frozenset(
    ops("""
        mul.Tensor mul_.Tensor div.Tensor div_.Tensor div.Tensor_mode div_.Tensor_mode floor_divide.default
        floor_divide_.Tensor
    """)
)
HALVES = (torch.half, torch.bfloat16)


def pointwise(op: Op, in_dims: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    if op in _SCALES and (dtype := _half_scaled(in_dims, args)):
        return op(*_aligned(in_dims, (args[0].to(dtype).float(), args[1])), **kwargs).to(dtype), 0
    out = op(*_aligned(in_dims, args), **kwargs)
    return out, (0,) * len(out) if type(out) is tuple else 0


def pointwise_in_place(op: Op, in_dims: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    if op in _SCALES and _half_scaled(in_dims, args):
        return NotImplemented
    aligned = _aligned(in_dims, args, kept=1)
    # Writing to a padded or promoted copy of the target would hide an error, or lose the write.
    if in_dims[0] is None or aligned[0].dim() != args[0].dim() or aligned[0].dtype != args[0].dtype:
        return NotImplemented
    op(*aligned, **kwargs)
    return args[0], in_dims[0]


def _half_scaled(in_dims: tuple[Any, ...], args: tuple[Any, ...]) -> torch.dtype | None:
    """The result's dtype, if it is half precision and the factor is 0-d: that is used without rounding."""
    x, factor = args
    if in_dims[1] is None or factor.dim() != 1 or not factor.is_cpu or not isinstance(x, Tensor):
        return None
    dtype = _promoted(frozenset({(x.dtype, x.dim() == (in_dims[0] is not None)), (factor.dtype, True)}))
    return dtype if dtype in HALVES and dtype != factor.dtype else None


def _aligned(in_dims: tuple[Any, ...], args: tuple[Any, ...], kept: int = 0) -> list[Any]:
    """The operands, such that each example broadcasts and promotes as alone. The first `kept` are targets."""
    ranks = {i: x.dim() - (in_dims[i] is not None) for i, x in enumerate(args) if isinstance(x, Tensor)}
    widest = max(ranks.values())
    aligned = list(args)
    for i, rank in ranks.items():
        if in_dims[i] is not None:
            x = to_front(args[i], in_dims[i])
            if rank == 0 and len(ranks) > 1:
                x = as_scalar_operand(x, [(args[j], ranks[j]) for j in ranks])
            elif i >= kept and len(ranks) > 1 and 0 < x.stride(0) < max(x.stride()):
                x = x.contiguous()  # a batch dim among the example's own would reorder the result's in memory
            aligned[i] = x if rank == widest else pad_rank(x, widest)
    return aligned


def as_scalar_operand(x: Tensor, operands: list[tuple[Tensor, int]]) -> Tensor:
    """A 0-d tensor yields its dtype and device to the other operands. A batch of them must be made to."""
    if x.is_cpu:
        device = next((other.device for other, _ in operands if not other.is_cpu), None)
        x = x if device is None else x.to(device)
    if x.dtype == torch.bool:  # never wins a promotion, and may be a condition
        return x
    dtype = _promoted(frozenset((other.dtype, rank == 0) for other, rank in operands))
    return x if x.dtype == dtype else x.to(dtype)


@functools.cache
def _promoted(operands: frozenset[tuple[torch.dtype, bool]]) -> torch.dtype:
    """The common dtype of (dtype, is 0-d) operands: the 0-d ones count only if they are of a higher kind."""
    wide, scalar = (
        functools.reduce(torch.promote_types, [d for d, is_0d in operands if is_0d == wanted], torch.bool)
        for wanted in (False, True)
    )
    if _kind(scalar) <= _kind(wide):
        return wide
    return wide.to_complex() if wide.is_floating_point else scalar


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


@batches("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(call: Call) -> Any:
    if "value" in call.batched:
        return NotImplemented
    rank = max(call.rank("self"), call.rank("mask"))
    return call.run(**{name: pad_rank(call[name], rank) for name in call.batched})


@decomposes("masked_fill.Tensor")
def masked_fill_with_own_value(x: Tensor, mask: Tensor, value: Tensor) -> Any:
    if value.dim() or _kind(value.dtype) > _kind(x.dtype):  # then the op asks whether each value fits
        return NotImplemented
    if value.dtype != x.dtype and x.dtype != torch.bool and not x.is_complex() and value.dtype != torch.bool:
        limits = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
        wide = value.detach().double()
        require((wide.clamp(limits.min, limits.max) == wide) | ~wide.isfinite(), "the value overflows")
    return torch.where(mask, value.to(x.device, x.dtype), x).contiguous()


@batches("_dirichlet_grad _standard_gamma_grad fake_quantize_per_tensor_affine_cachemask")
def without_broadcasting(call: Call) -> Any:
    return call.run(**{name: call.stacked(name) for name in call.tensors()})


@batches("log_sigmoid_forward")
def log_sigmoid(call: Call) -> Any:
    out, buffer = call.run()
    return out, buffer if buffer.shape == out.shape else Shared(buffer)  # CUDA leaves it empty


def _register() -> None:
    functional = [name for name in aten_names() if not name.endswith("_") and name not in _WRONGLY_TAGGED]
    tagged = [op for name in functional for op in aten_ops(name) if torch.Tag.pointwise in op.tags]
    for op in tagged + ops(_UNTAGGED):
        entry(op).rule = functools.partial(pointwise, op)
        name, overload = op.__name__.split(".")
        for twin in aten_ops(f"{name}_.{overload}"):
            entry(twin).rule = functools.partial(pointwise_in_place, twin)
    for op in ops("__ilshift__ __irshift__ floor_divide_.Tensor"):
        entry(op).rule = functools.partial(pointwise_in_place, op)


_register()


@register_rule(torch.ops.aten.clamp.Tensor)
def clamp(in_dims: tuple[Any, ...], x: Tensor, *bounds: Any) -> tuple[Any, Any]:
    """Torch's gradient formula fails on bounds that are larger than `x`."""
    if in_dims[0] is None:
        size = next(bound.shape[d] for bound, d in zip(bounds, in_dims[1:], strict=True) if d is not None)
        x, in_dims = x.expand(size, *x.shape), (0, *in_dims[1:])
    return pointwise(torch.ops.aten.clamp.Tensor, in_dims, x, *bounds)
