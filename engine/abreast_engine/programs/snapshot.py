"""A function as it is now, out of reach of later changes."""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch

from abreast_engine.programs.reachable import (
    filled_cells,
    global_slots,
    is_copyable,
    is_user_module,
    parts,
    reach,
)
from abreast_engine.torch_private.dispatch import is_fake
from abreast_engine.torch_private.tensors import version_of


class Snapshot:
    """`fn` is a copy that later changes to the original's closure, globals and weights do not reach.

    Objects of installed libraries, other than modules and records, are shared with the original. So is
    whatever the methods of the user's classes name as globals, because a class is not copied.
    """

    def __init__(self, original: Callable[..., Any], *, copy_tensors: bool = True) -> None:
        self.original = original
        self.copy_tensors = copy_tensors
        self._versions: list[tuple[torch.Tensor, int | None]] = []
        self.device: torch.device | None = None  # of its tensors; a GPU if any is on one
        self._copies: dict[int, torch.Tensor] = {}
        reached = reach([original])
        pinned = reach(item for item in reached.values() if not is_copyable(item))
        memo = dict(pinned)
        functions = []
        for key, item in reached.items():
            if isinstance(item, torch.Tensor):
                frozen = self.frozen(item)
                memo.setdefault(key, frozen)
            elif isinstance(item, types.FunctionType) and key not in pinned:
                functions.append(item)
        try:
            self.fn: Callable[..., Any] = _copy_with_functions(original, functions, memo)
        except Exception:  # an object of the user's that refuses to be copied; its tensors are still frozen
            self.fn, memo = original, {}
        self._twins = {
            key: (item, memo[key])
            for key, item in reached.items()
            if memo.get(key, item) is not item and _has_identity(item)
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


def _length(item: Any) -> Any:
    """Takes the place of `len` in the copy. The built-in would tie a captured program to one length."""
    return item.shape[0] if isinstance(item, torch.Tensor) and is_fake(item) and item.ndim else len(item)


def _has_identity(item: Any) -> bool:
    return not isinstance(item, torch.Tensor | dict | list | tuple | set)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor)
    with torch.inference_mode(False):
        clone = tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            clone = torch.nn.Parameter(clone, tensor.requires_grad)
        vars(clone).update(vars(tensor))
        return clone.requires_grad_(tensor.requires_grad)


def _copy_with_functions(root: Any, functions: list[types.FunctionType], memo: dict[int, Any]) -> Any:
    """`copy.deepcopy` leaves functions and modules alone, so it is handed twins, filled afterwards."""
    modules: dict[int, types.ModuleType] = {}
    cells: dict[int, types.CellType] = {}

    def twin_module(namespace: dict[str, Any]) -> types.ModuleType:
        if id(namespace) not in modules:
            modules[id(namespace)] = types.ModuleType("twin")
            vars(modules[id(namespace)]).update({"len": _length} | namespace)
        return modules[id(namespace)]

    for fn in functions:
        namespace = vars(twin_module(fn.__globals__)) if global_slots(fn) else fn.__globals__
        closure = tuple(cells.setdefault(id(cell), types.CellType()) for cell in fn.__closure__ or ())
        memo[id(fn)] = types.FunctionType(fn.__code__, namespace, fn.__name__, None, closure)
        for _, part in parts(fn):
            if is_user_module(part):
                memo[id(part)] = twin_module(vars(part))
    for fn in functions:
        twin = memo[id(fn)]
        twin.__defaults__, twin.__kwdefaults__, twin.__dict__ = copy.deepcopy(
            (fn.__defaults__, fn.__kwdefaults__, fn.__dict__), memo
        )
        for namespace, name in global_slots(fn):
            if name in namespace:
                vars(twin_module(namespace))[name] = copy.deepcopy(namespace[name], memo)
        for cell in filled_cells(fn).values():
            cells[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    return copy.deepcopy(root, memo)
