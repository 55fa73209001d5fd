"""A job's inputs, as a source of chunks."""

import copy
import dataclasses
import itertools
import operator
import threading
from collections import OrderedDict, UserDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from abreast.wire.arrays import collector_paused, is_array, is_tensor
from abreast.wire.nests import PLAIN

CHUNK_BYTES = 8 << 20
_MOST_ALIKE = 64
_NUMBER_BYTES = 32  # of a Python number in a list
_OVER_SEQUENCES = {type(iter([])), type(iter(())), type(iter(range(0)))}

# A chunk waits for an iterator to fill it, in spells that grow with its size, while examples keep coming.
_SPELLS = 10
_SHORTEST_SPELL = 0.002
_SPELL_PER_EXAMPLE = 2e-6


class Source(Protocol):
    total: int | None

    def take(self, most: int, room: int) -> Sized:
        """The next examples, of about `room` bytes at most: at least one, or none at the end."""

    def close(self) -> None: ...


def source_of(inputs: Any) -> Source:
    _refuse_ambiguous(inputs)
    if is_tensor(inputs):
        return _Slices(inputs.detach())
    if isinstance(inputs, np.ndarray | list | tuple | range):
        return _Slices(inputs[:])
    if isinstance(inputs, Iterator) and _gives_stored_items(inputs):
        return _Stored(inputs)
    if hasattr(inputs, "__len__") and not hasattr(inputs, "__iter__"):  # a Dataset need not raise at its end
        examples: Iterator[Any] = map(inputs.__getitem__, range(len(inputs)))
    else:
        examples = iter(inputs)
    stream = Stream(None if examples is inputs else operator.length_hint(inputs) or None)
    threading.Thread(target=stream.read, args=(examples,), name="abreast-inputs", daemon=True).start()
    return stream


def _refuse_ambiguous(inputs: Any) -> None:
    if isinstance(inputs, str | bytes | bytearray):
        raise TypeError(f"inputs is a single {type(inputs).__name__}: for one example, pass [inputs]")
    if isinstance(inputs, Mapping):
        raise TypeError(
            "inputs is a dict: for one example, pass [inputs]; for a dict of columns, pass "
            "(dict(zip(inputs, row)) for row in zip(*inputs.values()))"
        )
    if hasattr(inputs, "columns") and hasattr(inputs, "shape"):
        raise TypeError(
            "inputs is a table, and iterating over it would give columns: pass one column, "
            "zip(table['a'], table['b']) for one column per argument, or table.to_numpy()"
        )
    if isinstance(inputs, tuple) and any(is_array(each) and each.ndim for each in inputs):
        raise TypeError(
            "inputs is a tuple of tensors: pass zip(X, Y) for one tensor per argument, "
            "[(x, y)] for one example, or list(inputs) for one example per tensor"
        )
    if getattr(inputs, "ndim", None) == 0:
        raise TypeError("inputs has no first dim to count examples: for one example, pass [inputs]")
    if not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
        raise TypeError(
            f"inputs is a {type(inputs).__name__}, not an iterable: for one example, pass [inputs]"
        )


def _gives_stored_items(iterator: Any) -> bool:
    """Such an iterator, as in zip(X, Y), runs none of the user's code: it never pauses or reuses a buffer."""
    if type(iterator) is zip:
        reduced = iterator.__reduce__()  # longer if it is strict, and so may raise part of the way
        return len(reduced) == 2 and all(map(_gives_stored_items, reduced[1]))
    if type(iterator) is type(iter(np.empty(0))):
        return type(iterator.__reduce__()[1][0]) is np.ndarray
    return type(iterator) in _OVER_SEQUENCES


class _Slices:
    def __init__(self, examples: Any) -> None:
        self.total: int | None = len(examples)
        self._examples = examples
        self._start = 0

    def take(self, most: int, room: int) -> Sequence[Any]:
        chunk = fitted(self._examples[self._start : self._start + most], room)
        self._start += len(chunk)
        return chunk

    def close(self) -> None:
        self._examples = ()


class _Stored:
    total: int | None = None

    def __init__(self, examples: Iterator[Any]) -> None:
        self._examples = examples
        self._ready: list[Any] = []

    def take(self, most: int, room: int) -> Sequence[Any]:
        with collector_paused():
            self._ready += itertools.islice(self._examples, max(most - len(self._ready), 0))
        chunk = fitted(self._ready[:most], room)
        del self._ready[: len(chunk)]
        return chunk

    def close(self) -> None:
        self._examples = iter(())


class Stream:
    """Filled from another thread, so that an iterator that pauses holds back no example already given."""

    def __init__(self, total: int | None = None) -> None:
        self.total = total
        self._ready: deque[Any] = deque()
        self._changed = threading.Condition()
        self._wanted = self._wanted_bytes = self._example_bytes = 1
        self._capacity = 1  # in examples
        self._unmeasured = 0
        self._ended = False
        self._error: BaseException | None = None

    def take(self, most: int, room: int) -> Sequence[Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._ended)
            if not self._ready:
                if self._error:
                    raise self._error
                return []
            self._wanted, self._wanted_bytes = most, room
            self._resize()
            self._changed.notify_all()
            spell = max(_SHORTEST_SPELL, self._capacity * _SPELL_PER_EXAMPLE)
            for _ in range(_SPELLS):
                had = len(self._ready)
                self._changed.wait_for(lambda: len(self._ready) >= self._capacity or self._ended, spell)
                if len(self._ready) == had:
                    break
            self._changed.notify_all()
            count = min(len(self._ready), most)
            return list(map(deque.popleft, itertools.repeat(self._ready, count)))

    def close(self, error: BaseException | None = None) -> None:
        """The examples given so far can still be taken, and after them `error` is raised."""
        with self._changed:
            self._ended, self._error = True, self._error or error
            self._changed.notify_all()

    def give(self, example: Any) -> bool:
        """False if the giver must now call `wait_for_room`."""
        if self._unmeasured:
            self._unmeasured -= 1
        else:
            self._example_bytes = _measure(example)
            self._unmeasured = _taken_as_alike(CHUNK_BYTES // self._example_bytes) - 1
            self._resize()
        self._ready.append(copy_of(example))  # an iterator may refill one buffer for every example
        if 1 < len(self._ready) < self._capacity and not self._ended:
            return True
        with self._changed:
            self._changed.notify_all()
            return len(self._ready) < self._capacity and not self._ended

    def wait_for_room(self) -> bool:
        """False if no more examples are wanted."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) < self._capacity or self._ended)
            return not self._ended

    def read(self, examples: Iterator[Any]) -> None:
        try:
            for example in examples:
                if not (self.give(example) or self.wait_for_room()):
                    break
        except BaseException as error:
            self.close(error)
        self.close()

    def _resize(self) -> None:
        self._capacity = min(self._wanted, max(self._wanted_bytes // self._example_bytes, 1))


def copy_of(value: Any) -> Any:
    if (kind := type(value)) in PLAIN:
        return value
    if kind is tuple or kind is list:
        return kind(value if PLAIN.issuperset(map(type, value)) else map(copy_of, value))
    if kind is dict:
        return {key: copy_of(child) for key, child in value.items()}
    if isinstance(value, (np.ndarray, bytearray)):
        return value.copy()
    if is_tensor(value):
        return (value.detach() if value.requires_grad else value).clone()
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(copy_of, value))
    if kind is OrderedDict:
        return OrderedDict(copy_of(dict(value)))
    if not _is_record(value):
        return value
    twin = copy.copy(value)
    vars(twin).update(copy_of(dict(vars(value))))
    return twin


def _is_record(value: Any) -> bool:
    """An object that is only its attributes."""
    kind = type(value)
    declared = dataclasses.is_dataclass(kind) or hasattr(kind, "model_dump")
    return (declared or issubclass(kind, (SimpleNamespace, UserDict))) and hasattr(value, "__dict__")


def fitting(example: Any, room: int) -> int:
    """How many such examples fit in so many bytes."""
    return max(room // _measure(example), 1)


def fitted(examples: Sequence[Any], room: int) -> Sequence[Any]:
    """As many of the first examples as fit in so many bytes."""
    if is_array(examples):
        return examples[: fitting(examples[:1], room)]
    end = 0
    while end < len(examples) and room > 0:
        size = _measure(examples[end])
        alike = _taken_as_alike(room // size)
        room, end = room - alike * size, end + alike
    return examples[:end]


def _taken_as_alike(fitting: int) -> int:
    """For how many examples one measurement stands. Sizes may change, but measuring takes time."""
    return min(max(fitting // _MOST_ALIKE, 1), _MOST_ALIKE)


def _measure(example: Any) -> int:
    try:
        return max(_size(example), 1)
    except RecursionError:  # it holds itself, and that is its own error
        return 1


def _size(value: Any) -> int:
    if is_tensor(value):
        return int(value.numel() * value.element_size())
    if isinstance(value, (tuple, list)):
        numbers = type(value) is list and {*map(type, value[:1] + value[-1:])} <= {int, float}
        return _NUMBER_BYTES * len(value) if numbers else sum(map(_size, value))
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    return _size(vars(value)) if _is_record(value) else getattr(value, "nbytes", 8)
