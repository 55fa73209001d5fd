"""Finds all the state that a function can reach."""

import dataclasses
import dis
import enum
import functools
import io
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from abreast_engine.errors import is_user_file

ATOMS = {int, float, complex, bool, str, bytes, type(None)}
_SEQUENCES = (list, tuple, set, frozenset, deque)
_LARGE = 10_000  # items; such a container is a table of data, whose items are shared and not looked into


def reach(roots: Iterable[Any]) -> dict[int, Any]:
    reached: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        item = waiting.pop()
        if type(item) not in ATOMS and id(item) not in reached:
            reached[id(item)] = item
            if not is_large(item):
                waiting += parts(item).values()
                waiting += item if isinstance(item, dict) else ()
    return reached


def is_large(item: Any) -> bool:
    return isinstance(item, (dict, *_SEQUENCES)) and len(item) > _LARGE


def is_consumable(item: object) -> bool:
    return isinstance(item, Iterator) and not isinstance(item, io.IOBase)


def parts(item: Any) -> dict[Any, Any]:
    """What the object holds, by name."""
    if isinstance(item, dict):
        return dict(item)
    if isinstance(item, _SEQUENCES):
        return dict(enumerate(list(item)))
    if isinstance(item, types.FunctionType):
        named: dict[Any, Any] = {"<defaults>": item.__defaults__, "<keywords>": item.__kwdefaults__} | vars(
            item
        )
        named |= {name: cell.cell_contents for name, cell in filled_cells(item).items()}
        for namespace, name in global_slots(item):
            if name in namespace:
                named[name if namespace is item.__globals__ else f"{namespace['__name__']}.{name}"] = (
                    namespace[name]
                )
        return named
    if isinstance(item, types.MethodType):
        return {"<self>": item.__self__, "<function>": item.__func__}
    if isinstance(item, types.BuiltinMethodType):
        return {} if isinstance(item.__self__, types.ModuleType) else {"<self>": item.__self__}
    if isinstance(item, functools.partial):
        return {"<function>": item.func, "<args>": item.args, "<keywords>": item.keywords}
    if isinstance(item, staticmethod | classmethod | property):
        return {"<function>": item.fget if isinstance(item, property) else item.__func__}
    if isinstance(item, type):
        named = dict(enumerate(item.__bases__)) | dict(vars(item)) if is_users(item) else {}
        return {name: part for name, part in named.items() if name != "__slotnames__"}  # copying caches that
    if is_instance(item):
        slots = {name: getattr(item, name, None) for name in getattr(type(item), "__slots__", ())}
        return {"<class>": type(item)} | getattr(item, "__dict__", {}) | slots
    return {}


def filled_cells(fn: types.FunctionType) -> dict[str, types.CellType]:
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != types.CellType()}


def global_slots(fn: types.FunctionType) -> list[tuple[dict[str, Any], str]]:
    """The globals that the user's function names, and what it may name in the user's modules."""
    if not is_user_file(fn.__code__.co_filename):
        return []
    slots = [(fn.__globals__, name) for name in names_in(fn.__code__, "_GLOBAL")]
    waiting = [namespace.get(name) for namespace, name in slots]
    waiting += [cell.cell_contents for cell in filled_cells(fn).values()]
    seen = set()
    while waiting:
        module = waiting.pop()
        if is_user_module(module) and module not in seen:
            seen.add(module)
            attributes = names_in(fn.__code__, "_ATTR", "_METHOD") & vars(module).keys()
            slots += [(vars(module), name) for name in attributes]
            waiting += [vars(module)[name] for name in attributes]
    return slots


def is_user_module(item: object) -> bool:
    if not isinstance(item, types.ModuleType):
        return False
    return item.__name__ == "__main__" or is_user_file(vars(item).get("__file__") or "<frozen")


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType, *opcode_endings: str) -> frozenset[str]:
    """The names that such instructions use, in the code and in the functions nested in it."""
    own = (op.argval for op in dis.get_instructions(code) if op.opname.endswith(opcode_endings))
    inner = (
        names_in(const, *opcode_endings) for const in code.co_consts if isinstance(const, types.CodeType)
    )
    return frozenset(own).union(*inner)


def is_users(kind: type) -> bool:
    return kind.__module__ not in sys.modules or is_user_module(sys.modules[kind.__module__])


def is_instance(item: object) -> bool:
    """Whether the object is data whose attributes are the function's state."""
    if isinstance(item, enum.Enum | types.ModuleType | torch.Tensor):
        return False
    known = isinstance(item, torch.nn.Module | types.SimpleNamespace) or dataclasses.is_dataclass(item)
    return known or is_users(type(item))


def is_copyable(item: object) -> bool:
    containers = (*_SEQUENCES, dict, bytearray, np.ndarray, torch.Tensor)
    callables = (types.FunctionType, types.MethodType, functools.partial)
    generators = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    return not isinstance(item, type) and (
        isinstance(item, (*containers, *callables, *generators)) or is_instance(item)
    )
