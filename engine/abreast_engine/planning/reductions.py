"""Sums, extremes and what is built from them, along a packed dim and for each example by itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast_engine.planning.segments import Layout, Segments
from abreast_engine.planning.staging import ragged_dim
from abreast_engine.programs.graph import Step
from abreast_engine.programs.sizes import is_symbolic
from abreast_engine.rules.pointwise import HALVES
from abreast_engine.rules.table import ops
from abreast_engine.torch_private.decompositions import parameters


def spread(x: Tensor, segments: Segments, dim: int) -> Tensor:
    """[B, ..., 1, ...] -> [..., T, ...], where each position has its own example's values."""
    return x.squeeze(dim + 1).index_select(0, segments.owners).movedim(0, dim)


@dataclass(frozen=True)
class _Over:
    """Reduces [..., T, ...] to [B, ..., 1, ...], along the packed dim and the `others`."""

    segments: Segments
    dim: int
    others: list[int]
    step: Step

    def total(self, x: Tensor, kind: str = "sum") -> Tensor:
        rows = (getattr(x, kind)(self.others, keepdim=True) if self.others else x).movedim(self.dim, 0)
        flat = rows.reshape(len(rows), -1)
        out = flat.new_zeros(len(self.segments.lengths), flat.shape[1])
        out.scatter_reduce_(0, self.segments.owners[:, None].expand_as(flat), flat, kind, include_self=False)
        return out.view(len(out), *rows.shape[1:]).unsqueeze(self.dim + 1)

    def mean(self, x: Tensor, correction: float = 0) -> Tensor:
        counts = self.segments.lengths * math.prod(x.shape[dim] for dim in self.others) - correction
        return self.total(x) / self.segments.tensor(counts.clip(0)).to(x.dtype).view(-1, *[1] * x.ndim)

    def spread(self, x: Tensor) -> Tensor:
        return spread(x, self.segments, self.dim)

    def variance(self, x: Tensor) -> Tensor:
        correction = self.step.named("correction")
        widens = x.is_cpu and x.dtype is not torch.float64  # as torch does, so that squares stay in range
        x = x.double() if widens else x
        # A second subtraction takes out the rounding of the first mean, which may exceed the deviations.
        for _ in range(1 if widens else 2):
            x = x - self.spread(self.mean(x))
        return self.mean(x * x, 1 if correction is None else correction)

    def softmax(self, x: Tensor) -> Tensor:
        x = (x - self.spread(self.total(x, "amax"))).exp()
        return x / self.spread(self.total(x))

    def log_softmax(self, x: Tensor) -> Tensor:
        x = x - self.spread(self.total(x, "amax"))
        return x - self.spread(self.total(x.exp()).log())

    def logsumexp(self, x: Tensor) -> Tensor:
        largest = self.total(x, "amax").nan_to_num(math.nan, 0, 0)
        return self.total((x - self.spread(largest)).exp()).log() + largest


_FORMULAS: dict[str, Callable[[_Over, Tensor], Tensor]] = {
    "sum.default sum.dim_IntList": _Over.total,
    "mean.default mean.dim": _Over.mean,
    "amax.default max.default": lambda over, x: over.total(x, "amax"),
    "amin.default min.default": lambda over, x: over.total(x, "amin"),
    "var.correction": _Over.variance,
    "std.correction": lambda over, x: over.variance(x).sqrt(),
    "linalg_vector_norm.default": lambda over, x: over.total(x * x).sqrt(),
    "_softmax.default": _Over.softmax,
    "_log_softmax.default": _Over.log_softmax,
    "logsumexp.default": _Over.logsumexp,
}
REDUCTIONS = {op: formula for names, formula in _FORMULAS.items() for op in ops(names)}


@dataclass(frozen=True)
class Reduction:
    step: Step
    dim: int
    others: list[int]

    @classmethod
    def of(cls, step: Step) -> "Reduction | None":
        if step.op not in REDUCTIONS or any(map(is_symbolic, step.arguments)):
            return None
        source, names = step.args[0], parameters(step.op).names
        given: Any = step.named("dim") if "dim" in names else None
        dims = {
            each % source.ndim for each in ([given] if type(given) is int else given or range(source.ndim))
        }
        dim, dtype = ragged_dim(source), step.result.dtype
        if dim is None or dim not in dims or source.dtype.is_complex or dtype.is_complex:
            return None
        # Whether the input is rounded to half precision first depends on the op and the device.
        if dtype is torch.bool or (dtype in HALVES and dtype is not source.dtype):
            return None
        if ("ord" in names and step.named("ord") != 2) or 0 in source.shape:
            return None
        return cls(step, dim, sorted(dims - {dim}))

    def run(self, x: Tensor, layout: Layout) -> Tensor:
        segments, out = layout[self.step.args[0].shape[self.dim]], self.step.result
        wide = torch.promote_types(out.dtype, torch.float32) if out.dtype.is_floating_point else torch.int64
        over = _Over(segments, self.dim, self.others, self.step)
        result = REDUCTIONS[self.step.op](over, x.to(out.dtype).to(wide)).to(out.dtype)
        return result if out.symbols else result.reshape(len(segments.lengths), *out.shape)
