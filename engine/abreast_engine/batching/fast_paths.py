"""Makes up for the one fused path of torch.nn that changes results.

Without gradients, nn.TransformerEncoder packs its input into a nested tensor, and so its last layer gives
zeros at padded positions. It skips that path under any torch function mode, ours included. We put the zeros
back.
"""

from typing import Any

from torch import Tensor

from abreast_engine.batching.level import Level
from abreast_engine.torch_private import encoder


def is_nested(level: Level, func: Any, tensor: Tensor) -> Any:
    """The encoder asks this of its input as it chooses a path."""
    frame = encoder.calling_encoder()
    if frame is not None:
        latest, layers_left = tensor, encoder.layer_count(frame)

        def zero_after_last_layer(next_call: Any) -> bool:
            nonlocal latest, layers_left
            if encoder.latest_output(frame) is not latest:
                latest, layers_left = encoder.latest_output(frame), layers_left - 1
            if not layers_left and (padding := encoder.skipped_padding(frame)) is not None:
                latest.masked_fill_(padding[..., None], 0)
            return not layers_left

        level.pending.append(zero_after_last_layer)
    return func(tensor)
