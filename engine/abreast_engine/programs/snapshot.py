"""A function as it is now, out of reach of later changes."""

import copy
import gc
import types
from collections.abc import Callable
from typing import Any

import torch

from abreast_engine.programs.copying import Copier
from abreast_engine.programs.reachable import is_copyable, is_instance, is_large, reach
from abreast_engine.torch_private.tensors import version_of

_BYTES_BETWEEN_COLLECTIONS = 256 << 20


class _Copied:
    """A copied function and its globals form a cycle, so old weights wait for a collection."""

    bytes = 0

    @classmethod
    def make_room(cls, size: int) -> None:
        if cls.bytes > _BYTES_BETWEEN_COLLECTIONS:
            cls.bytes = 0
            gc.collect()
        cls.bytes += size


class Snapshot:
    """`fn` is a copy that later changes to the original's closure, globals and weights do not reach.

    Objects of installed libraries, other than modules and records, are shared with the original. A class is
    not copied, so the objects that its methods name as globals are shared too.
    """

    def __init__(self, original: Callable[..., Any], *, copy_tensors: bool = True) -> None:
        self.original = original
        self.copy_tensors = copy_tensors
        self.device: torch.device | None = None  # of its tensors; a GPU if any is on one
        self._versions: list[tuple[torch.Tensor, int | None]] = []
        self._copies: dict[int, torch.Tensor] = {}
        reached = reach([original])
        memo = reach(item for item in reached.values() if not is_copyable(item))
        if copy_tensors:
            _Copied.make_room(sum(map(_bytes_of, reached.values())))
        for key, item in reached.items():
            if isinstance(item, torch.Tensor):
                memo.setdefault(key, self.frozen(item))
            elif is_large(item):
                memo.setdefault(key, copy.copy(item))
        try:
            self.fn: Callable[..., Any] = Copier(memo).copy(original, reached)
        except Exception:  # an object of the user's that refuses to be copied; its tensors are still frozen
            self.fn, memo = original, {}
        self._twins = {
            key: (item, memo[key])
            for key, item in reached.items()
            if key in memo and (is_instance(item) or isinstance(item, types.FunctionType))
        }

    def twin_of(self, item: Any) -> Any:
        """An argument that is one of the function's own objects must stay so, in case it asks with `is`."""
        return self._twins.get(id(item), (item, item))[1]

    def frozen(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as it was when the snapshot first met it."""
        if id(tensor) not in self._copies:
            self._versions.append((tensor, version_of(tensor)))
            if self.device is None or not tensor.is_cpu:
                self.device = tensor.device
            frozen = _clone(tensor) if self.copy_tensors else tensor
            self._copies[id(tensor)] = self._copies[id(frozen)] = frozen
        return self._copies[id(tensor)]

    def is_stale(self) -> bool:
        for tensor, version in self._versions:
            if version is not None and version_of(tensor) != version:
                return True
        return False


def _bytes_of(item: Any) -> int:
    is_plain = type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout is torch.strided
    return int(item.numel() * item.itemsize) if is_plain else 0


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor)
    with torch.inference_mode(False):
        clone = tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            clone = torch.nn.Parameter(clone, tensor.requires_grad)
        vars(clone).update(vars(tensor))
        return clone.requires_grad_(tensor.requires_grad)
