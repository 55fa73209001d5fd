"""Whether two results agree to rounding."""

from collections.abc import Iterable, Sequence

import torch

from abreast_engine.programs.graph import Graph

# The largest difference, as a share of the largest finite magnitude in the tensor, or of 1 if larger.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def loosest(dtypes: Iterable[torch.dtype]) -> float:
    """A result is only as precise as the coarsest dtype that it was computed in."""
    return max((TOLERANCES.get(dtype.to_real(), 0) for dtype in set(dtypes)), default=0)


def precision_of(graph: Graph) -> float | None:
    """For a graph whose dtypes are known. None if it is random."""
    values = (value for step in graph.steps for value in step.outputs)
    return None if graph.is_random else loosest(value.dtype for value in values)


def agree(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor], precision: float | None = 0) -> bool:
    """`precision` loosens each dtype's own tolerance. With None, only dtypes and shapes must match."""
    if [(x.dtype, x.shape) for x in these] != [(x.dtype, x.shape) for x in those]:
        return False
    pairs = zip(these, those, strict=True)
    return precision is None or all(_close(a.detach().to(b.device), b.detach(), precision) for a, b in pairs)


def _close(a: torch.Tensor, b: torch.Tensor, precision: float) -> bool:
    if a.is_complex():
        return _close(a.real, b.real, precision) and _close(a.imag, b.imag, precision)
    if a.dtype not in TOLERANCES or not a.numel():
        return torch.equal(a, b)
    scale = max(1.0, float(b.nan_to_num(0, 0, 0).abs().max()))
    return torch.allclose(a, b, rtol=0, atol=max(TOLERANCES[a.dtype], precision) * scale, equal_nan=True)
