"""Attention on packed examples, each of which sees only its own positions."""

import torch
from torch import Tensor

from abreast_engine.planning.segments import Layout, Segments
from abreast_engine.programs.graph import Graph, Step
from abreast_engine.programs.sizes import is_symbolic
from abreast_engine.torch_private.cuda import variable_length_attention

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_CUDA_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def is_plain_self_attention(step: Step) -> bool:
    """Query, key and value are all [1, H, L, E] with L alone ragged, with no mask but a causal one."""
    if step.op is not _ATTENTION or len(step.inputs) != 3 or step.is_random:
        return False
    query, key, value = step.inputs
    if any(x.constant is not None for x in step.inputs) or any(map(is_symbolic, step.arguments)):
        return False
    ragged = [is_symbolic(size) for size in query.shape]
    alike = key.shape == value.shape and (query.shape[0], *query.shape[2:]) == (1, *key.shape[2:])
    return ragged == [False, False, True, False] and key.shape[0] == 1 and alike


class PackedAttention:
    def __init__(self, graph: Graph) -> None:
        (step,) = graph.steps
        self._order = [graph.inputs.index(value) for value in step.inputs]
        self._options = {name: step.named(name) for name in ("is_causal", "scale", "enable_gqa")}
        query, key, _ = step.args[:3]
        self._length = query.shape[2]
        self._has_kernel = (
            query.dtype in _CUDA_DTYPES and query.shape[3] % 8 == 0 and query.shape == key.shape
        )

    def __call__(self, layout: Layout, *inputs: Tensor) -> list[Tensor]:
        segments = layout[self._length]
        rows = [inputs[position][0].transpose(0, 1) for position in self._order]  # [T, H, E]
        if self._has_kernel and rows[0].is_cuda and len(segments.groups) > 1:
            longest = max(length for _, length in segments.groups)
            causal, scale = self._options["is_causal"], self._options["scale"]
            out = variable_length_attention(rows, segments.offsets, longest, causal, scale)
        else:
            out = self._by_group(segments, rows)
        return [out.transpose(0, 1)[None]]

    def _by_group(self, segments: Segments, rows: list[Tensor]) -> Tensor:
        groups = zip(*[segments.by_group(x.transpose(0, 1), 1) for x in rows], strict=True)  # [B, H, L, E]
        outs = [_ATTENTION(*group, **self._options).transpose(1, 2).flatten(0, 1) for group in groups]
        return torch.cat(outs) if len(outs) > 1 else outs[0]
