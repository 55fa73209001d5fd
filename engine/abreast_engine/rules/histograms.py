"""Histograms, as a search for each point's bin and a sum into it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.table import decomposes, require


def _limits(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The given range, else that of the data; widened by `margin` if it is one point."""
    if given is None and x.numel():
        low, high = x.aminmax()
    else:
        low, high = (x.new_full((), limit) for limit in given or (0, 1))
    require(
        low.isfinite() & high.isfinite() & (low <= high), "a histogram's range must be finite, low to high"
    )
    widening = (low == high) * margin
    return low - widening, high + widening


@decomposes("histc")
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if bins <= 0 or not x.is_floating_point():
        return NotImplemented
    x = x.reshape(-1)
    start, end = _limits(x, None if low == high else (low, high), 1)
    places = ((x - start) * bins / (end - start)).nan_to_num().clamp(0, bins - 1).long()
    return x.new_zeros(bins).scatter_add(0, places, ((x >= start) & (x <= end)).to(x.dtype))


def _columns(points: Tensor) -> tuple[Tensor, ...]:
    return points.flatten(0, -2).unbind(1)


@decomposes("_histogramdd_bin_edges")
def bin_edges(points: Tensor, bins: Sequence[int], *, range: Any = None, **_: Any) -> Any:
    if len(bins) != points.shape[-1] or min(bins) <= 0 or (range and len(range) != 2 * len(bins)):
        return NotImplemented
    limits = [_limits(x, range and range[2 * i : 2 * i + 2], 0.5) for i, x in enumerate(_columns(points))]
    return [torch.linspace(*ends, n + 1, dtype=points.dtype) for ends, n in zip(limits, bins, strict=True)]


@decomposes("_histogramdd_from_bin_tensors")
def count(points: Tensor, edges: Any, *, weight: Tensor | None = None, density: bool = False) -> Any:
    if edges is NotImplemented or any(
        e.dim() != 1 or e.shape[0] < 2 or e.dtype != points.dtype for e in edges
    ):
        return NotImplemented
    if len(edges) != points.shape[-1] or (
        weight is not None and weight.numel() * len(edges) != points.numel()
    ):
        return NotImplemented
    if not points.is_floating_point():
        return NotImplemented
    shape = [e.shape[0] - 1 for e in edges]
    weights = points.new_ones(()) if weight is None else weight.reshape(-1)
    places: Any = 0
    for x, e, n in zip(_columns(points), edges, shape, strict=True):
        places = places * n + (torch.searchsorted(e.contiguous(), x.contiguous(), right=True) - 1).clamp(
            0, n - 1
        )
        weights = torch.where((x >= e[0]) & (x <= e[-1]), weights, 0)
    counts = points.new_zeros(math.prod(shape)).scatter_add(0, places, weights).view(shape)
    if not density:
        return counts
    return (
        counts / counts.sum() / functools.reduce(lambda a, b: a.unsqueeze(-1) * b, (e.diff() for e in edges))
    )


@decomposes("_histogramdd_from_bin_cts")
def count_evenly(points: Tensor, bins: Sequence[int], *, range: Any = None, **options: Any) -> Any:
    return count(points, bin_edges(points, bins, range=range), **options)


@decomposes("histogram")
def histogram(x: Tensor, bins: Any = 100, *, range: Any = None, **options: Any) -> Any:
    points = x.reshape(-1, 1)
    edges = [bins.clone()] if isinstance(bins, Tensor) else bin_edges(points, [bins], range=range)
    counts = count(points, edges, **options)
    return counts if counts is NotImplemented else (counts, edges[0])
