"""Notes all the state that a function can reach, so that a change to it shows."""

import operator
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.errors import ChangedStateError
from abreast_engine.programs.reachable import ATOMS, parts, reach
from abreast_engine.torch_private.dispatch import is_fake
from abreast_engine.torch_private.tensors import raw_bytes, version_of

_CHECKSUM_ELEMENTS = 4096  # a write through `.data` moves no version counter, so small tensors are read too


def _is_recomputed(old: Tensor, new: Tensor) -> bool:
    return not is_fake(new) and (old.dtype, old.device) == (new.dtype, new.device) and torch.equal(old, new)


class State:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.reached = list(reach([fn]).values())
        self._notes = [(item, parts(item), _contents(item)) for item in self.reached]

    def check(self, is_recomputed: Callable[[Tensor, Tensor], bool] = _is_recomputed) -> None:
        """Raises if anything has changed.

        A module may set an attribute to the same tensor on every call, as weight norm does. That is undone.
        """
        for item, before, contents in self._notes:
            now = parts(item)
            if len(now) != len(before) or _contents(item) != contents:
                raise self._changed(item, next(iter(now.keys() - before.keys()), None))
            if all(map(operator.is_, now.values(), before.values())) and list(now) == list(before):
                continue
            for name, old in before.items():
                new = now.get(name, self)
                if new is old or (type(old) in ATOMS and repr(old) == repr(new)):
                    continue
                replaced = (
                    isinstance(item, torch.nn.Module) and isinstance(old, Tensor) and isinstance(new, Tensor)
                )
                if not (replaced and is_recomputed(old, new)):
                    raise self._changed(item, name)
                vars(item)[name] = old

    def _changed(self, item: Any, name: object) -> ChangedStateError:
        aliases = (alias for _, named, _ in self._notes for alias, part in named.items() if part is item)
        names = (each for each in (name, *aliases) if isinstance(each, str) and each.isidentifier())
        what = next((f"`{each}`" for each in names), f"a {type(item).__name__}")
        return ChangedStateError(f"it changes its own state ({what})")


def legacy_numpy_state(generator: Any = np.random) -> object:
    _, key, *position = generator.get_state()
    return key.tobytes(), position


def _contents(item: Any) -> object:
    if isinstance(item, Tensor) and not torch.nn.parameter.is_lazy(item):
        small = item.layout is torch.strided and item.is_cpu and item.numel() <= _CHECKSUM_ELEMENTS
        return version_of(item), small and zlib.crc32(raw_bytes(item)), item.is_leaf and id(item.grad)
    if isinstance(item, np.ndarray | bytearray):
        return zlib.crc32(np.asarray(item).tobytes())
    if isinstance(item, np.random.Generator):
        return repr(item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return legacy_numpy_state(item)
    return zlib.crc32(raw_bytes(item.get_state())) if isinstance(item, torch.Generator) else None
