"""A job's inputs, as a source of chunks."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Protocol

import numpy as np

from abreast.wire.arrays import is_array, is_tensor

CHUNK_BYTES = 8 << 20
_PLAIN = frozenset({int, float, str, bytes, bool, type(None)})

# A chunk waits for an iterator to fill it, in spells that grow with its size, while examples keep coming.
_SPELLS = 10
_SHORTEST_SPELL = 0.002
_SPELL_PER_EXAMPLE = 2e-6


class Source(Protocol):
    total: int | None

    def take(self, most: int) -> Sized:
        """The next examples: at least one, or none at the end."""

    def close(self) -> None: ...


def source_of(inputs: Any) -> Source:
    if isinstance(inputs, str | bytes | bytearray):
        raise TypeError(f"inputs is a single {type(inputs).__name__}: for one example, pass [inputs]")
    if isinstance(inputs, Mapping):
        raise TypeError(
            "inputs is a dict: for one example, pass [inputs]; for a dict of columns, pass "
            "(dict(zip(inputs, row)) for row in zip(*inputs.values()))"
        )
    if isinstance(inputs, tuple) and any(is_array(each) and each.ndim for each in inputs):
        raise TypeError(
            "inputs is a tuple of tensors: pass zip(X, Y) for one tensor per argument, "
            "[(x, y)] for one example, or list(inputs) for one example per tensor"
        )
    if is_tensor(inputs) or isinstance(inputs, np.ndarray):
        if inputs.ndim == 0:
            raise TypeError("inputs has no first dim to count examples: for one example, pass [inputs]")
        return _Slices(inputs.detach() if is_tensor(inputs) else inputs)
    if isinstance(inputs, list | tuple | range):
        return _Slices(inputs[:])
    if not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
        raise TypeError(
            f"inputs is a {type(inputs).__name__}, not an iterable: for one example, pass [inputs]"
        )
    return _Stream(iter(inputs))


class _Slices:
    def __init__(self, examples: Any) -> None:
        self.total: int | None = len(examples)
        self._examples = examples
        self._start = 0

    def take(self, most: int) -> Sequence[Any]:
        if self._start < len(self._examples):
            most = min(most, _fitting(self._examples[self._start]))
        chunk: Sequence[Any] = self._examples[self._start : self._start + most]
        self._start += len(chunk)
        return chunk

    def close(self) -> None:
        self._examples = ()


class _Stream:
    """Read on a thread of its own, so that an iterator that pauses holds back no example already given."""

    total: int | None = None

    def __init__(self, examples: Iterator[Any]) -> None:
        self._ready: deque[Any] = deque()
        self._changed = threading.Condition()
        self._room = 1
        self._ended = False
        self._error: BaseException | None = None
        threading.Thread(target=self._read, args=(examples,), name="abreast-inputs", daemon=True).start()

    def take(self, most: int) -> Sequence[Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._ended)
            if not self._ready:
                if self._error:
                    raise self._error
                return []
            self._room = min(most, _fitting(self._ready[0]))
            self._changed.notify_all()
            spell = max(_SHORTEST_SPELL, self._room * _SPELL_PER_EXAMPLE)
            for _ in range(_SPELLS):
                had = len(self._ready)
                self._changed.wait_for(lambda: len(self._ready) >= self._room or self._ended, spell)
                if len(self._ready) == had:
                    break
            self._changed.notify_all()
            return [self._ready.popleft() for _ in range(min(len(self._ready), self._room))]

    def close(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _read(self, examples: Iterator[Any]) -> None:
        try:
            for example in examples:
                self._ready.append(copy_of(example))  # an iterator may refill one buffer for every example
                if not 1 < len(self._ready) < self._room:
                    with self._changed:
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: len(self._ready) < self._room or self._ended)
                if self._ended:
                    break
        except BaseException as error:
            self._error = error
        self.close()


def copy_of(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) in (tuple, list):
        return type(value)(value if _PLAIN.issuperset(map(type, value)) else map(copy_of, value))
    if type(value) is dict:
        return {key: copy_of(child) for key, child in value.items()}
    if is_tensor(value):
        return (value.detach() if value.requires_grad else value).clone()
    return value.copy() if isinstance(value, np.ndarray | bytearray) else value


def _fitting(example: Any) -> int:
    """How many such examples fit in a chunk."""
    return max(CHUNK_BYTES // max(_size(example), 1), 1)


def _size(value: Any) -> int:
    if isinstance(value, tuple | list | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    if is_tensor(value):
        return int(value.numel() * value.element_size())
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)
