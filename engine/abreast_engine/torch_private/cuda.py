"""CUDA kernels that have no public name."""

from collections.abc import Sequence

import torch
from torch import Tensor

_NO_MASK, _CAUSAL_FROM_TOP_LEFT = 0, 1


def variable_length_attention(
    operands: Sequence[Tensor], offsets: Tensor, longest: int, causal: bool, scale: float | None
) -> Tensor:
    """Query, key, value and result are [T, H, E]. Unlike the flash kernel, this one takes float32."""
    query, key, value = (x.contiguous()[None] for x in operands)
    mask = _CAUSAL_FROM_TOP_LEFT if causal else _NO_MASK
    outputs = torch.ops.aten._efficient_attention_forward(
        query, key, value, None, offsets, offsets, longest, longest, 0.0, mask, False, scale=scale
    )
    out: Tensor = outputs[0][0]
    return out
