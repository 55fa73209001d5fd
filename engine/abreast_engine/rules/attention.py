"""Scaled dot-product attention. The batch joins N, so that the fused kernels see their usual [N, H, L, E]."""

from typing import Any

from torch import Tensor

from abreast_engine.rules.dims import fold, pad_rank
from abreast_engine.rules.table import Call, Shared, batches

_MASKS = ("attn_mask", "attn_bias")
_NOT_PER_EXAMPLE = ("cum_seq_q", "cum_seq_k", "philox_seed", "philox_offset")


def _into_n(call: Call, rank: int) -> dict[str, Tensor]:
    """Tensors of `rank` dims have the batch folded into the first. A mask may broadcast along that dim."""
    names = [name for name in call.tensors() if name not in _NOT_PER_EXAMPLE]
    tensors = {name: call.stacked(name) for name in names if name not in _MASKS}
    for name in set(names).intersection(_MASKS):
        if name in call.batched or (call.rank(name) == rank and call.shape(name)[0] != 1):
            mask = pad_rank(call.stacked(name), rank)
            tensors[name] = mask.expand(-1, call.shape("query")[0], *mask.shape[2:])
    return {name: fold(x) for name, x in tensors.items()}


@batches("scaled_dot_product_attention.default")
def attention(call: Call) -> Any:
    rank, masked = call.rank("query"), call["attn_mask"] is not None
    alike = rank == call.rank("key") == call.rank("value") and rank >= 2 + call["enable_gqa"]
    if call["dropout_p"] or not alike or (masked and not 2 <= call.rank("attn_mask") <= rank):
        return NotImplemented
    if rank < 4:  # alone these miss the fused kernels, which treat NaN differently; so does [B, 1, H, L, E]
        names = [name for name in call.tensors() if name in call.batched or name not in _MASKS]
        return call.run(**{name: pad_rank(call.stacked(name), 4) for name in names}).flatten(0, 4 - rank)
    if not call.shape("query")[0] == call.shape("key")[0] == call.shape("value")[0]:
        return NotImplemented
    return call.unfolded(call.run(**_into_n(call, rank)))


@batches("""
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention.default _scaled_dot_product_flash_attention_for_cpu
""")
def fused_attention(call: Call) -> Any:
    if call["dropout_p"]:
        return NotImplemented
    out, logsumexp, *state = call.run(**_into_n(call, 4))
    return *call.unfolded((out, logsumexp)), *map(Shared, state)


@batches("""
    _scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward
""")
def fused_attention_backward(call: Call) -> Any:
    return NotImplemented if call["dropout_p"] else call.unfolded(call.run(**_into_n(call, 4)))
