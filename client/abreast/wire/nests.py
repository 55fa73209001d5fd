"""Takes a nest of tuples, lists and dicts apart into its layout and its leaves, and puts it back."""

import itertools
import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from abreast.wire.arrays import Array, is_array

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST_LIST = 64


class Node(msgspec.Struct, omit_defaults=True):
    kind: Literal["tuple", "list", "dict"]
    children: "list[Node | None]"
    keys: list[str | int] = []

    def __post_init__(self) -> None:
        if len(self.keys) != (len(self.children) if self.kind == "dict" else 0):
            raise ValueError("a dict has one key per child, and other nodes have none")


Layout = Node | None  # None stands for a leaf


def flatten(value: Any, leaves: list[Any]) -> Layout:
    """Appends the leaves: arrays, and plain values. A list of plain values is one leaf."""
    if is_array(value):
        leaves.append(value)
    elif type(value) in PLAIN or (type(value) is list and _are_plain(value)):
        msgspec.msgpack.encode(value)  # a huge int or broken text fails here, alone
        leaves.append(value)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "USO":
        return flatten(value.tolist(), leaves)
    elif isinstance(value, tuple | list):
        children = [flatten(child, leaves) for child in value]
        return Node("tuple" if isinstance(value, tuple) else "list", children)
    elif isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return Node("dict", [flatten(child, leaves) for child in value.values()], list(value))
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "MmV":
        raise TypeError(f"an array of dtype {value.dtype} cannot be sent")
    elif isinstance(value, bytearray):
        leaves.append(bytes(value))
    elif hasattr(value, "model_dump"):  # a pydantic model
        dumped = value.model_dump(mode="json", by_alias=True)
        return flatten(_with_nans(dumped, value.model_dump(by_alias=True, warnings=False)), leaves)
    else:
        raise TypeError(
            f"this {type(value).__name__} cannot be sent: use tensors, arrays, numbers, text, bytes and "
            "None, in tuples, lists, and dicts keyed by text or integers"
        )
    return None


def _with_nans(dumped: Any, original: Any) -> Any:
    """In its JSON mode, pydantic turns NaN and infinity into None unless their field is typed as a float."""
    if dumped is None and isinstance(original, float) and not math.isfinite(original):
        return float(original)
    if type(dumped) is dict and isinstance(original, dict) and len(dumped) == len(original):
        return dict(zip(dumped, map(_with_nans, dumped.values(), original.values()), strict=True))
    if type(dumped) is list and isinstance(original, list | tuple) and len(dumped) == len(original):
        return list(map(_with_nans, dumped, original))
    return dumped


def flatten_together(values: Sequence[Any], columns: list[Array | list[Any]]) -> Layout:
    """`flatten` for many values, with no Python call for each. Raises unless they are plainly alike."""
    if _are_plain(values):
        columns.append(list(values))
        msgspec.msgpack.encode(columns[-1])
        return None
    (kind,) = set(map(type, values))
    if kind in (tuple, list):
        children = [flatten_together(column, columns) for column in zip(*values, strict=True)]
        return Node("tuple" if kind is tuple else "list", children)
    if kind is dict and {str} >= set(map(type, values[0])):
        (keys,) = set(map(tuple, values))
        by_key = zip(*map(dict.values, values), strict=True)
        return Node("dict", [flatten_together(column, columns) for column in by_key], list(keys))
    if not is_array(values[0]) or len(set(map(operator.attrgetter("dtype"), values))) > 1:
        raise TypeError("the values are not arrays of one dtype")
    columns.append(Array.stack(values))
    return None


def unflatten(layout: Layout, leaves: Iterator[Any]) -> Any:
    return unflatten_together(layout, ([leaf] for leaf in leaves), 1)[0]


def unflatten_together(layout: Layout, columns: Iterator[Sequence[Any]], count: int) -> Sequence[Any]:
    if layout is None:
        return next(columns)
    children = [unflatten_together(child, columns, count) for child in layout.children]
    rows = zip(*children, strict=True) if children else itertools.repeat((), count)
    if layout.kind == "dict":
        return [dict(zip(layout.keys, row, strict=True)) for row in rows]
    return list(rows if layout.kind == "tuple" else map(list, rows))


def leaf_count(layout: Layout) -> int:
    return 1 if layout is None else sum(map(leaf_count, layout.children))


def holds_a_tensor(values: Sequence[Any], at_a_glance: bool = False) -> bool:
    """Whether any of the nests does. A glance passes over lists that begin with a plain value."""
    if (tensor := getattr(sys.modules.get("torch"), "Tensor", None)) is None:
        return False
    for _ in range(_DEEPEST_LIST):  # one level at a time, since that runs in C
        kinds = set(map(type, values))
        if any(issubclass(kind, tensor) for kind in kinds):
            return True
        if not (nests := {kind for kind in kinds if issubclass(kind, tuple | list | Mapping)}):
            break
        if at_a_glance and list in nests:
            values = [each for each in values if not (type(each) is list and each and type(each[0]) in PLAIN)]
        mappings = {kind for kind in nests if issubclass(kind, Mapping)}
        distinct = {id(each): each for each in values if type(each) in nests}.values()
        children = [each.values() if type(each) in mappings else each for each in distinct]
        if PLAIN.issuperset(map(type, itertools.chain.from_iterable(children))):
            break
        values = list(itertools.chain.from_iterable(children))
    return False


def _are_plain(values: Sequence[Any]) -> bool:
    """Whether each is a plain value, or lists of them. One level at a time, since that runs in C."""
    for _ in range(_DEEPEST_LIST):
        kinds = set(map(type, values))
        if (others := kinds - PLAIN) != {list}:
            return not others
        lists = values if len(kinds) == 1 else [value for value in values if type(value) is list]
        if set(map(type, itertools.chain.from_iterable(lists))) <= PLAIN:
            return True
        values = list(itertools.chain.from_iterable({id(each): each for each in lists}.values()))
    return False
