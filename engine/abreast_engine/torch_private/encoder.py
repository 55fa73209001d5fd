"""Reads the progress of nn.TransformerEncoder.forward from its frame."""

import sys
from types import FrameType

import torch
from torch import Tensor

_FORWARD = torch.nn.TransformerEncoder.forward.__code__


def calling_encoder() -> FrameType | None:
    """The frame of the encoder that is making the call now in a torch function mode, if one is."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("abreast_engine."):
        frame = frame.f_back
    return frame if frame.f_code is _FORWARD else None


def latest_output(frame: FrameType) -> Tensor:
    output: Tensor = frame.f_locals["output"]
    return output


def layer_count(frame: FrameType) -> int:
    return len(frame.f_locals["self"].layers)


def skipped_padding(frame: FrameType) -> Tensor | None:
    """The positions that the encoder would skip, were it not for the torch function mode."""
    names = frame.f_locals
    if "has_torch_function" not in names["why_not_sparsity_fast_path"]:
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in names["tensor_args"]):
        return None
    padding: Tensor = names["src_key_padding_mask"] != 0
    return padding
