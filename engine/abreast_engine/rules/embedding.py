"""Embeddings. Tables that differ by example are stacked into one, and the indices shifted to match."""

from typing import Any

import torch

from abreast_engine.rules.dims import fold, folded_index
from abreast_engine.rules.table import Call, batches


@batches("embedding")
def embedding(call: Call) -> Any:
    if call.only("indices"):
        if not call["scale_grad_by_freq"] or not call["weight"].requires_grad:
            return call.run()  # else an index would be counted across examples
    elif call.rank("weight") != 2:
        return NotImplemented
    indices = call.stacked("indices")
    rows = folded_index(indices, call.shape("weight")[0])
    out = call.run(weight=fold(call.stacked("weight")), indices=rows, padding_idx=-1)
    if call["padding_idx"] < 0 or not out.requires_grad:
        return out
    return torch.where((indices == call["padding_idx"]).unsqueeze(-1), out.detach(), out)


@batches("embedding_dense_backward")
def embedding_backward(call: Call) -> Any:
    grad, indices, count = call.stacked("grad_output"), call.stacked("indices"), call["num_weights"]
    if call["padding_idx"] >= 0:
        grad = grad.masked_fill((indices == call["padding_idx"]).unsqueeze(-1), 0)
    rows = folded_index(indices, count)
    return call.unfolded(
        call.run(grad_output=grad, indices=rows, num_weights=call.size * count, padding_idx=-1)
    )
