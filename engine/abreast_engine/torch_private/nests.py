"""Nests of tuples, lists, dicts and whatever else is registered with torch."""

from typing import Any

from torch.utils import _pytree
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["TreeSpec", "spread", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]


def spread(prefix: Any, structure: TreeSpec) -> list[Any] | None:
    """One item of `prefix` for each leaf of `structure`; None if `prefix` is not the top of it."""
    return _pytree._broadcast_to_and_flatten(prefix, structure)
