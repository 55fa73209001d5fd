"""Splits arguments and results into a hashable outline and the leaves that vary between examples."""

import dataclasses
import enum
from collections import OrderedDict, UserDict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

# (kind, detail, *children). A leaf's kind is what the function sees: Tensor, ndarray, float or int.
Outline = tuple[Any, ...]

NUMBER_DTYPES: dict[type, torch.dtype] = {
    float: torch.float64, np.float64: torch.float64, np.float32: torch.float32,
    int: torch.int64, np.int64: torch.int64, np.int32: torch.int32,
}  # fmt: skip
_LEAVES: dict[type, Outline] = {
    torch.nn.Parameter: (torch.Tensor,),
    **{kind: (kind,) for kind in (torch.Tensor, np.ndarray, *NUMBER_DTYPES)},
}
_AMBIGUOUS_KEYS = {bool, float}  # they equal integers, so outlines would too
_FIXED = (str, bytes, bool, np.bool_, type(None), enum.Enum, torch.dtype, torch.device, type)


class Opaque(Exception):
    """A nest holds something that cannot be split into fixed parts and tensors."""


def arguments_of(example: Any) -> tuple[Any, ...]:
    return example if type(example) is tuple else (example,)


def flatten(nest: Any, leaves: list[Any], stand_in: Any = None) -> Outline:
    """Appends the leaves. `stand_in(item)` may claim any other item, giving its kind and its leaf."""
    kind = type(nest)
    if (outline := _LEAVES.get(kind)) is not None:
        leaves.append(nest)
        return outline
    if kind is tuple or kind is list:
        return (kind, None, *[flatten(item, leaves, stand_in) for item in nest])
    if kind is dict:
        if not _AMBIGUOUS_KEYS.isdisjoint(map(type, nest)):
            raise Opaque("a dict keyed by floats or booleans")
        return (dict, tuple(nest), *[flatten(item, leaves, stand_in) for item in nest.values()])
    if stand_in is not None and (claimed := stand_in(nest)) is not None:
        leaves.append(claimed[1])
        return (claimed[0],)
    if isinstance(nest, _FIXED):
        return (None, (kind, nest))
    if isinstance(nest, tuple) and (
        kind is torch.Size or hasattr(kind, "_fields") or hasattr(kind, "n_fields")
    ):
        return (tuple, kind, *[flatten(item, leaves, stand_in) for item in nest])
    if isinstance(nest, OrderedDict):
        parts = [dict(nest), vars(nest)]
        return (OrderedDict, kind, *[flatten(part, leaves, stand_in) for part in parts])
    if _is_record(nest) or (stand_in is not None and _is_plain_object(nest)):
        return (object, kind, flatten(vars(nest), leaves, stand_in))
    raise Opaque(f"a {kind.__qualname__}, which is not a tensor, an array, a plain value or a nest of them")


def columns_of(items: Sequence[Any]) -> list[Sequence[Any]] | None:
    """For each leaf, that leaf of every item. None unless they are plain nests with one outline."""
    kinds = set(map(type, items))
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind in _LEAVES:
        return [items]
    if kind is dict and len(set(map(tuple, items))) == 1 and set(map(type, items[0])) <= {str}:
        items = list(map(dict.values, items))
    elif kind not in (tuple, list) or len(set(map(len, items))) > 1:
        return None
    children = [columns_of(child) for child in zip(*items, strict=True)]
    return None if None in children else [column for child in children for column in child or ()]


def _is_record(nest: object) -> bool:
    if not hasattr(nest, "__dict__") or isinstance(nest, dict | list | tuple):
        return False
    return dataclasses.is_dataclass(nest) or isinstance(nest, SimpleNamespace | UserDict)


def _is_plain_object(nest: object) -> bool:
    """Such as a cache of keys and values. Only results are taken apart: an argument's identity may matter."""
    kind = type(nest)
    special = getattr(kind, "__slots__", ()) or hasattr(kind, "__del__") or callable(nest)
    return kind.__new__ is object.__new__ and hasattr(nest, "__dict__") and not special


def rebuild(outline: Outline, leaves: Iterator[Any]) -> Any:
    return rebuild_each(outline, ([leaf] for leaf in leaves), 1)[0]


def rebuild_each(outline: Outline, columns: Iterator[Sequence[Any]], count: int) -> Sequence[Any]:
    """`count` nests, from a column for each leaf."""
    if len(outline) == 1:
        return next(columns)
    kind, detail, *children = outline
    if kind is None:
        return [detail[1]] * count
    built = [rebuild_each(child, columns, count) for child in children]
    rows = zip(*built, strict=True) if built else [()] * count
    if kind is dict:
        return [dict(zip(detail, row, strict=True)) for row in rows]
    if detail is None or kind is tuple:
        make: Any = getattr(detail, "_make", detail or kind)
        return list(map(make, rows))
    return [_record(detail, *row) for row in rows]


def _record(kind: Any, *parts: dict[Any, Any]) -> Any:
    """From its attributes, after its items if it is an ordered dict. Its own constructor is not run."""
    record = kind.__new__(kind)
    vars(record).update(parts[-1])
    for key, item in parts[0].items() if len(parts) > 1 else ():
        OrderedDict.__setitem__(record, key, item)
    return record


class _Same:
    """Equal to another if it holds the very same object."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item

    __hash__ = None  # type: ignore[assignment]


def identity_of(arguments: Any, stand_in: Any = None) -> object:
    """Changes if an item of the nest is added, dropped, replaced or reshaped, but not if it is written to."""
    leaves: list[Any] = []
    try:
        outline = flatten(arguments, leaves, stand_in)
    except Opaque:
        return None
    return outline, [(_Same(x), isinstance(x, torch.Tensor) and (x.shape, x.stride())) for x in leaves]


def leaf_kinds(outline: Outline) -> list[type]:
    if len(outline) == 1:
        return [outline[0]]
    return [kind for child in outline[2:] for kind in leaf_kinds(child)]


def as_tensor(leaf: Any) -> torch.Tensor:
    """Shares memory with the leaf where it can."""
    if isinstance(leaf, torch.Tensor):
        if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_quantized:
            raise Opaque("a sparse, nested or quantized tensor")
        return leaf
    try:
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(leaf if leaf.flags.carray else leaf.copy())
        return torch.tensor(leaf, dtype=NUMBER_DTYPES[type(leaf)])
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise Opaque(f"a value that no tensor can hold ({error})") from None


def from_tensor(tensor: torch.Tensor, kind: type) -> Any:
    if kind is torch.Tensor:
        return tensor
    return tensor.numpy(force=True) if kind is np.ndarray else kind(tensor.item())
