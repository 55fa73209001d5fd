"""A sequence of examples or results, held as runs of alike ones, each run stacked leaf by leaf.

Requests, replies and a worker's batch all have this form, so that many examples of one shape
cross every layer with no work per example.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, ClassVar

import msgspec

from abreast.wire.arrays import Array, is_array, is_tensor
from abreast.wire.nests import Layout, flatten, flatten_together, leaf_count, unflatten_together

Column = Array | list[Any]


class Rows(msgspec.Struct, tag="rows", tag_field="part"):
    """`count` nests with one layout. Each leaf is a column: a stacked array, or a list of plain values."""

    count: Annotated[int, msgspec.Meta(ge=1)]
    layout: Layout
    columns: list[Column]

    def __getitem__(self, rows: slice) -> "Rows":
        count = len(range(self.count)[rows])
        return Rows(count, self.layout, [column[rows] for column in self.columns])

    def values(self, split: Callable[[Array], Sequence[Any]]) -> Sequence[Any]:
        columns = (split(column) if isinstance(column, Array) else column for column in self.columns)
        return unflatten_together(self.layout, columns, self.count)


class Failure(msgspec.Struct, tag="failure", tag_field="part", gc=False):
    """Stands in the place of one example that has no result."""

    code: str
    message: str
    type: str | None = None  # the nearest built-in class of the exception
    count: ClassVar[int] = 1


Part = Rows | Failure

encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(list[Part])


def decode(body: bytes) -> list[Part]:
    """Raises ValueError, naming the place, unless the body is well formed."""
    try:
        parts = _decoder.decode(body)
        for rows in parts:
            if isinstance(rows, Rows):
                lengths = [c.shape[:1] if isinstance(c, Array) else (len(c),) for c in rows.columns]
                if lengths != [(rows.count,)] * leaf_count(rows.layout):
                    raise ValueError("rows need one column per leaf, and `count` entries in each column")
    except (msgspec.DecodeError, RecursionError, TypeError) as error:
        raise ValueError(str(error)) from None
    return parts


def total(parts: Iterable[Part]) -> int:
    return sum(part.count for part in parts)


def pack(values: Iterable[Any]) -> list[Part]:
    """A value that cannot travel becomes a Failure; one that is a Failure stays one."""
    values = list(values)
    return _pack_alike(values) or _pack_runs(map(_take_apart, values))


def pack_sorted(values: Sequence[Any]) -> tuple[list[Part], list[int] | None]:
    """As `pack`, in fewer parts: alike values are brought together. Gives their order, if it is new."""
    if parts := _pack_alike(values):
        return parts, None
    taken = list(map(_take_apart, values))
    groups: dict[Any, list[int]] = {}
    for index, (likeness, _) in enumerate(taken):
        key = None if type(likeness) is Failure else (encode(likeness[0]), *likeness[1])
        groups.setdefault(key, []).append(index)
    order = list(itertools.chain.from_iterable(groups.values()))
    return _pack_runs(map(taken.__getitem__, order)), order


def _pack_alike(values: Sequence[Any]) -> list[Part]:
    columns: list[Column] = []
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return [Rows(len(values), flatten_together(values, columns), columns)] if values else []
    return []


def _pack_runs(taken_apart: Iterable[tuple[Any, list[Any]]]) -> list[Part]:
    parts: list[Part] = []
    for likeness, run in itertools.groupby(taken_apart, key=lambda taken: taken[0]):
        rows = [leaves for _, leaves in run]
        if isinstance(likeness, Failure):
            parts += [likeness] * len(rows)
            continue
        layout, forms = likeness
        try:
            by_leaf = zip(forms, zip(*rows, strict=True), strict=True)
            columns: list[Column] = [
                Array.stack(leaves) if form else list(leaves) for form, leaves in by_leaf
            ]
            parts.append(Rows(len(rows), layout, columns))
        except (TypeError, ValueError, RuntimeError) as error:
            parts += [_unsendable(error)] * len(rows)
    return parts


def pack_stacked(stacked: Any, count: int) -> Rows:
    """From one nest whose arrays all count `count` values along their first dim."""
    leaves: list[Any] = []
    layout = flatten(stacked, leaves)
    if not all(is_array(leaf) and leaf.shape[:1] == (count,) for leaf in leaves):
        raise TypeError(f"every leaf must be an array of {count} rows")
    return Rows(count, layout, [Array.of(leaf) for leaf in leaves])


def unpack(parts: Iterable[Part], split: Callable[[Array], Sequence[Any]]) -> list[Any]:
    values: list[Any] = []
    for part in parts:
        values += part.values(split) if isinstance(part, Rows) else [part]
    return values


def merge(parts: Iterable[Part]) -> list[Part]:
    """Joins neighbours that are alike."""
    merged: list[Part] = []
    for _, group in itertools.groupby(parts, key=_likeness):
        run = list(group)
        rows = [part for part in run if isinstance(part, Rows)]
        merged += [joined(rows)] if rows else run
    return merged


def joined(alike: Sequence[Rows]) -> Rows:
    if len(alike) == 1:
        return alike[0]
    columns = zip(*[rows.columns for rows in alike], strict=True)
    return Rows(total(alike), alike[0].layout, list(map(_concatenate, columns)))


def forms_of(rows: Rows) -> tuple[Any, ...]:
    """Rows with equal layouts and forms are alike."""
    return tuple([(c.dtype, c.shape[1:]) if isinstance(c, Array) else None for c in rows.columns])


def cut(parts: Iterable[Part], counts: Iterable[int]) -> list[list[Part]]:
    """Divides the sequence into consecutive pieces of the given lengths."""
    remaining = list(parts)[::-1]
    pieces = []
    for count in counts:
        piece = []
        while count:
            part = remaining.pop()
            if isinstance(part, Rows) and part.count > count:
                remaining.append(part[count:])
                part = part[:count]
            piece.append(part)
            count -= part.count
        pieces.append(piece)
    return pieces


def _take_apart(value: Any) -> tuple[Any, list[Any]]:
    if type(value) is Failure:
        return value, []
    leaves: list[Any] = []
    try:
        layout = flatten(value, leaves)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        return _unsendable(error), []
    return (layout, list(map(_form, leaves))), leaves


def _form(leaf: Any) -> tuple[Any, ...] | None:
    if is_tensor(leaf):
        return leaf.dtype, leaf.shape, leaf.device, leaf.layout
    return (leaf.dtype.str, leaf.shape, type(leaf)) if is_array(leaf) else None


def _unsendable(error: Exception) -> Failure:
    return Failure("unsendable", str(error), "TypeError")


def _likeness(part: Part) -> Any:
    return None if isinstance(part, Failure) else (part.layout, forms_of(part))


def _concatenate(columns: Sequence[Any]) -> Column:
    if isinstance(columns[0], Array):
        return Array.concatenate(columns)
    return list(itertools.chain.from_iterable(columns))
