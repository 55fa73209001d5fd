"""Joins the parts of a split batch into vmap's result."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.batching.level import explained
from abreast_engine.batching.parts import Part
from abreast_engine.errors import VmapError
from abreast_engine.torch_private.nests import spread, tree_unflatten

_REMEDY = "Make every branch return the same shapes and dtypes, or use plan(fn).map, which returns a list"


def merged(parts: list[Part], size: int, out_dims: Any, nested_layout: torch.layout | None, name: str) -> Any:
    """`nested_layout` is that of a ragged argument, if there is one; only then may results be ragged."""
    structure = parts[0].structure
    if any(part.structure != structure for part in parts[1:]):
        raise VmapError(explained(name, "examples return results of different structures", _REMEDY))
    if structure.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        out_dims = out_dims[0]
    dims = [out_dims] * structure.num_leaves if type(out_dims) is int else spread(out_dims, structure)
    if dims is None:
        raise ValueError(
            f"vmap({name}, ..., out_dims={out_dims}): out_dims is not compatible with the structure of "
            f"`outputs`, which is {structure}."
        )
    order = np.argsort(np.concatenate([part.rows for part in parts])) if len(parts) > 1 else None
    leaves = []
    for i, dim in enumerate(dims):
        if dim is None:
            leaves.append(_shared(parts, i, name))
            continue
        pieces = [_stacked(part, i, size, name) for part in parts]
        whole = pieces[0] if order is None else _joined(pieces, order, nested_layout, name)
        if whole.is_nested and dim % whole.dim():
            raise ValueError(f"vmap({name}, ...): a ragged result must have an out_dim of 0, not {dim}.")
        leaves.append(whole if dim == 0 or whole.is_nested else whole.movedim(0, dim))
    return tree_unflatten(leaves, structure)


def _stacked(part: Part, i: int, size: int, name: str) -> Tensor:
    leaf = part.leaves[i]
    if not isinstance(leaf, Tensor):
        raise ValueError(
            f"vmap({name}, ...): `{name}` must only return Tensors, got type {type(leaf)}. Return "
            "torch.tensor(value), or set out_dims to None for a value that all examples share."
        )
    if part.batched[i]:
        return leaf
    count = size if part.rows is None else len(part.rows)
    return leaf.expand(count, *leaf.shape) if leaf.layout == torch.strided else torch.stack([leaf] * count)


def _shared(parts: list[Part], i: int, name: str) -> Any:
    first = parts[0].leaves[i]
    if any(part.batched[i] or not _equal(part.leaves[i], first) for part in parts):
        raise ValueError(
            f"vmap({name}, ...): `{name}` can not return a BatchedTensor, or any value that differs between "
            "examples, when out_dim is None. Give that result an integer out_dim."
        )
    return first


def _equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, 0, 0, equal_nan=True)
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else isinstance(a, Hashable) and a == b)


def _joined(pieces: list[Tensor], order: Any, nested_layout: torch.layout | None, name: str) -> Tensor:
    kinds = {(tuple(piece.shape[1:]), piece.dtype) for piece in pieces}
    if len(kinds) == 1:
        return torch.cat(pieces).index_select(0, torch.from_numpy(order).to(pieces[0].device))
    if nested_layout is None or len({(len(shape), dtype) for shape, dtype in kinds}) > 1:
        found = " and ".join(sorted(f"{list(shape)} of {dtype}" for shape, dtype in kinds)[:3])
        raise VmapError(explained(name, f"examples return results that cannot be stacked: {found}", _REMEDY))
    examples = [example for piece in pieces for example in piece.unbind()]
    examples = [examples[position] for position in order]
    ragged = [
        dim for dim, sizes in enumerate(zip(*(s for s, _ in kinds), strict=True)) if len(set(sizes)) > 1
    ]
    if nested_layout != torch.jagged or len(ragged) > 1:  # the jagged layout has one ragged dim
        return torch.nested.as_nested_tensor(examples, layout=torch.strided)
    nested = torch.nested.as_nested_tensor([x.transpose(0, ragged[0]) for x in examples], layout=torch.jagged)
    return nested.transpose(1, ragged[0] + 1) if ragged[0] else nested
