"""Whether two results agree to rounding."""

from collections.abc import Sequence

import torch

# The largest difference, as a share of the largest finite magnitude in the tensor, or of 1 if larger.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def agree(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor], *, values: bool = True) -> bool:
    """With `values=False`, for results that are random, only dtypes and shapes must match."""
    if [(x.dtype, x.shape) for x in these] != [(x.dtype, x.shape) for x in those]:
        return False
    return not values or all(
        _close(a.detach().to(b.device), b.detach()) for a, b in zip(these, those, strict=True)
    )


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_complex():
        return _close(a.real, b.real) and _close(a.imag, b.imag)
    if a.dtype not in TOLERANCES or not a.numel():
        return torch.equal(a, b)
    scale = max(1.0, float(b.nan_to_num(0, 0, 0).abs().max()))
    return torch.allclose(a, b, rtol=0, atol=TOLERANCES[a.dtype] * scale, equal_nan=True)
