"""Ops that draw random numbers. These rules give each example its own; batching/draws.py does the rest."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast_engine.registry import entry
from abreast_engine.rules.dims import pad_rank
from abreast_engine.rules.table import Call, batches, decomposes, ops
from abreast_engine.torch_private.decompositions import parameters
from abreast_engine.torch_private.ops import Op

_LIKE = """
    rand_like.default rand_like.generator randn_like.default randn_like.generator randint_like.default
    randint_like.generator randint_like.low_dtype randint_like.low_generator_dtype bernoulli.p
"""
_FILLS = """
    bernoulli_.float cauchy_ exponential_ geometric_ log_normal_ normal_ uniform_ random_.default random_.from
    random_.to
"""
_SIZED = """
    rand.default rand.generator randn.default randn.generator randint.default randint.generator randint.low
    randint.low_generator normal.float_float
"""

# Ops that take only the shape and dtype from their tensor, so that examples can share one draw.
IGNORE_VALUES = frozenset(ops(_LIKE) + ops(_FILLS))

# Ops that take no tensor: factory(count, *args, **kwargs) -> [count, ...].
FACTORIES: dict[Op, Callable[..., Tensor]] = {}


@batches(_LIKE + _FILLS)
def fill(call: Call) -> Any:
    keeps_layout = call.arguments.get("memory_format") in (
        None,
        torch.preserve_format,
        torch.contiguous_format,
    )
    return call.run() if keeps_layout else NotImplemented


@batches("bernoulli.default poisson.default _standard_gamma.default normal.Tensor_float normal.float_Tensor")
def from_parameter(call: Call) -> Any:
    return call.run()


@batches("normal.Tensor_Tensor binomial.default")
def from_two_parameters(call: Call) -> Any:
    rank = max(call.rank(name) for name in call.tensors())
    return call.run(**{name: pad_rank(call.stacked(name), rank) for name in call.tensors()})


@batches("bernoulli_.Tensor")
def bernoulli_in_place(call: Call) -> Any:
    if call.rank("p") > call.rank("self"):
        return NotImplemented
    return call.run(p=pad_rank(call.stacked("p"), call.rank("self")))


@batches("_sample_dirichlet.default")
def dirichlet(call: Call) -> Any:
    return call.run() if call.rank("self") else NotImplemented


@batches("multinomial.default")
def multinomial(call: Call) -> Any:
    if call.rank("self") == 2:  # [B, n, classes] -> [B * n, classes]
        return call.unfolded(call.run(**call.folded(self=0)))
    return call.run() if call.rank("self") == 1 else NotImplemented


@decomposes("native_dropout.default")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


@decomposes("rrelu_with_noise.default")
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    slopes = torch.where(x <= 0, torch.empty_like(x).uniform_(lower, upper, generator=generator), 1)
    noise.copy_(slopes)
    return x * slopes


def _sized(op: Op, count: int, /, *args: Any, **kwargs: Any) -> Any:
    position = parameters(op).names.index("size")
    return op(*args[:position], [count, *args[position]], *args[position + 1 :], **kwargs)


def _permutations(count: int, n: int, *, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    keys = torch.randint(torch.iinfo(torch.int64).max, (count, n), **kwargs)  # too many to tie
    return keys.argsort(1).to(dtype or torch.int64)


FACTORIES.update({op: functools.partial(_sized, op) for op in ops(_SIZED)})
FACTORIES.update(dict.fromkeys(ops("randperm.default randperm.generator"), _permutations))
entry(torch.ops.aten.rrelu_with_noise_.default).decomposition = lambda x, *rest: x.copy_(
    rrelu(x.clone(), *rest)
)
