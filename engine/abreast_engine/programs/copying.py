"""A deep copy that takes in functions, their globals and the user's modules, which `copy.deepcopy` leaves."""

import copy
import inspect
import types
from typing import Any

import torch

from abreast_engine.programs.reachable import filled_cells, global_slots, is_user_module, is_users, parts
from abreast_engine.torch_private.dispatch import is_fake


class Copier:
    """`copy.deepcopy` is handed an empty twin of each function and module, to be filled afterwards."""

    def __init__(self, memo: dict[int, Any]) -> None:
        """`memo` holds, by id, the objects that are to be shared or that have been copied already."""
        self._memo = memo
        self._modules: dict[int, types.ModuleType] = {}
        self._cells: dict[int, types.CellType] = {}

    def copy(self, root: Any, reached: dict[int, Any]) -> Any:
        own = [item for key, item in reached.items() if key not in self._memo]
        functions = [item for item in own if isinstance(item, types.FunctionType)]
        for fn in functions:
            closure = tuple(
                self._cells.setdefault(id(cell), types.CellType()) for cell in fn.__closure__ or ()
            )
            self._memo[id(fn)] = self._twin(fn, closure)
            for module in filter(is_user_module, parts(fn).values()):
                self._memo[id(module)] = self._module(vars(module))
        for fn in functions:
            self._fill(fn, self._memo[id(fn)])
        twin = copy.deepcopy(root, self._memo)
        for item in own:
            if isinstance(item, torch.nn.Module) and id(item) in self._memo:
                self._bind_methods(self._memo[id(item)])
        return twin

    def _module(self, namespace: dict[str, Any]) -> types.ModuleType:
        if id(namespace) not in self._modules:
            self._modules[id(namespace)] = types.ModuleType("twin")
            vars(self._modules[id(namespace)]).update({"len": _length} | namespace)
        return self._modules[id(namespace)]

    def _twin(self, fn: types.FunctionType, closure: Any) -> types.FunctionType:
        namespace = vars(self._module(fn.__globals__)) if global_slots(fn) else fn.__globals__
        twin = types.FunctionType(fn.__code__, namespace, fn.__name__, fn.__defaults__, closure)
        twin.__kwdefaults__ = fn.__kwdefaults__
        return twin

    def _fill(self, fn: types.FunctionType, twin: types.FunctionType) -> None:
        twin.__defaults__, twin.__kwdefaults__, twin.__dict__ = copy.deepcopy(
            (fn.__defaults__, fn.__kwdefaults__, fn.__dict__), self._memo
        )
        for namespace, name in global_slots(fn):
            if name in namespace:
                vars(self._module(namespace))[name] = copy.deepcopy(namespace[name], self._memo)
        for cell in filled_cells(fn).values():
            self._cells[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, self._memo)

    def _bind_methods(self, module: torch.nn.Module) -> None:
        """Gives the copy methods of its own, which see the globals as they are now."""
        for name in {name for kind in filter(is_users, type(module).__mro__) for name in vars(kind)}:
            method = inspect.getattr_static(module, name)
            plain = isinstance(method, types.FunctionType) and not name.startswith("__")
            if plain and name not in vars(module) and global_slots(method):
                vars(module)[name] = types.MethodType(self._twin(method, method.__closure__), module)


def _length(item: Any) -> Any:
    """Takes the place of `len` in the copy. The built-in would tie a captured program to one length."""
    return item.shape[0] if isinstance(item, torch.Tensor) and is_fake(item) and item.ndim else len(item)
