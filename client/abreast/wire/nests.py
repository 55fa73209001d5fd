"""Takes a nest of tuples, lists and dicts apart into its layout and its leaves, and puts it back."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from abreast.wire.arrays import is_array

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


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
    elif _is_plain(value):
        msgspec.msgpack.encode(value)  # a huge int or broken text fails here, alone
        leaves.append(value)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "USO":
        return flatten(value.tolist(), leaves)
    elif isinstance(value, tuple | list):
        children = [flatten(child, leaves) for child in value]
        return Node("tuple" if isinstance(value, tuple) else "list", children)
    elif isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return Node("dict", [flatten(child, leaves) for child in value.values()], list(value))
    else:
        raise TypeError(
            f"this {type(value).__name__} cannot be sent: use tensors, arrays, numbers, text, bytes and "
            "None, in tuples, lists, and dicts keyed by text or integers"
        )
    return None


def unflatten(layout: Layout, leaves: Iterator[Any]) -> Any:
    if layout is None:
        return next(leaves)
    children = [unflatten(child, leaves) for child in layout.children]
    if layout.kind == "dict":
        return dict(zip(layout.keys, children, strict=True))
    return tuple(children) if layout.kind == "tuple" else children


def leaf_count(layout: Layout) -> int:
    return 1 if layout is None else sum(map(leaf_count, layout.children))


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is list and all(map(_is_plain, value)))
