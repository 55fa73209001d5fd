"""Ops that torch's own decompositions serve."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from abreast_engine.registry import entry
from abreast_engine.rules.table import ops, use_torch_decompositions
from abreast_engine.torch_private.decompositions import torch_decomposition

use_torch_decompositions("""
    _chunk_cat _euclidean_dist _fused_rms_norm_backward _unsafe_masked_index
    _unsafe_masked_index_put_accumulate binary_cross_entropy_backward block_diag dist huber_loss_backward
    log_sigmoid_backward mse_loss_backward nll_loss2d_backward nll_loss_backward norm.Scalar
    norm.ScalarOpt_dtype renorm rot90 rrelu_with_noise_backward smooth_l1_loss_backward
    soft_margin_loss_backward trace unfold_backward
""")

# Those decompositions compute half precision in float32, and get there by this op.
entry(torch.ops.prims.convert_element_type.default).decomposition = lambda x, dtype: x.to(dtype)


def _unless_integer(decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For integers, the kernel rounds otherwise than the decomposition."""
    dtype = kwargs.get("dtype") or torch.float
    return decomposition(*args, **kwargs) if dtype.is_floating_point or dtype.is_complex else NotImplemented


for _op in ops("linspace logspace"):
    if _decomposition := torch_decomposition(_op):
        entry(_op).decomposition = functools.partial(_unless_integer, _decomposition)
