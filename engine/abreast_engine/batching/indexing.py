"""`x[k]` and `x[k] = v`, where `k` is a batched 0-d integer.

Torch would read `k` into Python, which splits the batch by its value. A gather keeps the batch whole, but
gives a copy where torch gives a view. Should the function do something that tells the two apart, the level
runs again and splits by value after all.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching import births
from abreast_engine.batching.level import STALE, Level
from abreast_engine.batching.tensor import BatchedTensor, is_batched, memory_of, owner_of
from abreast_engine.errors import EngineError
from abreast_engine.torch_private.transforms import without_transforms


def get_item(level: Level, func: Any, base: Tensor, index: Any) -> Any:
    items = _items(index)
    if not _applies(level, base, items):
        return func(base, index)
    if not level.call.index_by_value:
        try:
            if (found := _as_advanced(base, items)) is not None:
                view, keys, squeezed = found
                copy = view[keys][0] if squeezed else view[keys]
                return _watched(level, base, items, copy) if squeezed else copy
        except EngineError:
            raise
        except (IndexError, RuntimeError):
            pass  # for torch to raise in its own words
    return func(base, _by_value(items))


def set_item(level: Level, func: Any, base: Tensor, index: Any, value: Any) -> Any:
    items = _items(index)
    if not _applies(level, base, items):
        return func(base, index, value)
    if not level.call.index_by_value:
        try:
            if (found := _as_advanced(base, items)) is not None:
                view, keys, _ = found
                return func(
                    view, keys, value.to(base.dtype, copy=True) if isinstance(value, Tensor) else value
                )
        except EngineError:
            raise
        except (IndexError, RuntimeError):
            pass
    _require_own(level, base)
    return func(base, _by_value(items), value)


def _items(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_key(item: Any) -> bool:
    return (
        isinstance(item, Tensor)
        and type(without_transforms(item)) is BatchedTensor
        and item.dim() == 0
        and item.dtype in (torch.int64, torch.int32)
    )


def _applies(level: Level, base: Tensor, items: tuple[Any, ...]) -> bool:
    """Whether there is a key, and the result is batched here. If not, a level further out decides."""
    keys = [item for item in items if _is_key(item)]
    return bool(keys) and any(is_batched(without_transforms(tensor), level) for tensor in (base, *keys))


def _by_value(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(int(item) if _is_key(item) else item for item in items)


def _as_advanced(base: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...], bool] | None:
    """A view and an advanced index of it that pick the same elements, and whether that adds a leading dim."""
    basic = [item is None or item is ... or type(item) in (int, slice) for item in items]
    if not all(is_basic or _is_key(item) for is_basic, item in zip(basic, items, strict=True)):
        # A key can join other advanced indices, unless that would move their dims to the front.
        advanced = [position for position, is_basic in enumerate(basic) if not is_basic]
        others = [items[position] for position in advanced if not _is_key(items[position])]
        if advanced[-1] - advanced[0] >= len(advanced) or not all(
            type(item) is list or (isinstance(item, Tensor) and item.dim()) for item in others
        ):
            return None
        return base, tuple(item[None] if _is_key(item) else item for item in items), False
    view = base[tuple(slice(None) if _is_key(item) else item for item in items)]
    skipped = base.dim() - sum(item is not None and item is not ... for item in items)
    dims, dim = [], 0
    for item in items:
        dims += [dim] if _is_key(item) else []
        dim += skipped if item is ... else type(item) is not int
    keys = tuple(item[None] for item in items if _is_key(item))
    return view.movedim(dims, list(range(len(dims)))), keys, True


def _watched(level: Level, base: Tensor, items: tuple[Any, ...], copy: Tensor) -> Tensor:
    """Arranges to notice a write to the copy or to its source."""
    inner = without_transforms(copy)
    assert is_batched(inner, level), "_applies has checked that the result is batched at this level"
    owner, reference = owner_of(inner), weakref.ref(copy)

    def expect_write_back(call: Any) -> bool:
        """The one write that is allowed is the middle step of `base[k] += ...`."""
        if (
            call is None
            or call[0] is not Tensor.__setitem__
            or call[1] is not base
            or call[3] is not reference()
        ):
            level.index_by_value()
        if list(map(id, _items(call[2]))) != list(map(id, items)):
            level.index_by_value()
        return True

    def before_write() -> None:
        _require_own(level, base)
        level.pending.append(expect_write_back)

    owner.before_write = before_write
    level.gathered.setdefault(memory_of(base), []).append(weakref.ref(owner))
    return copy


def _require_own(level: Level, base: Tensor) -> None:
    if not is_batched(without_transforms(base), level):
        births.batch_from_birth(level, "indexing", base)


def note_write(level: Level, target: Tensor) -> None:
    """A view would see this write, so the copies that stand in for views may not be read again."""
    for reference in level.gathered.pop(memory_of(target), []):
        if (copy := reference()) is not None:
            note_write(level, copy)
            for tensor in (copy, *(view() for view in copy.views or ())):
                if tensor is not None:
                    tensor.rows = STALE
