"""A tensor's version counter and bytes."""

from typing import Any

import torch


def version_of(tensor: torch.Tensor) -> int | None:
    """None for an inference tensor, which has no counter."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def raw_bytes(tensor: torch.Tensor) -> Any:
    """A buffer of the elements in row-major order."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
