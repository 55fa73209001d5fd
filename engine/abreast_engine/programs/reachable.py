"""Finds all the state that a function can reach, and notes it so that a change shows."""

import dataclasses
import dis
import enum
import functools
import io
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from abreast_engine.errors import is_user_file
from abreast_engine.torch_private.tensors import raw_bytes, version_of

_ATOMS = {int, float, complex, bool, str, bytes, type(None)}
_SEQUENCES = (list, tuple, set, frozenset, deque)
_CHECKSUM_ELEMENTS = 4096  # a write through `.data` moves no version counter, so small tensors are read too

# {(id of an object, name of a part): what that part is now}
State = dict[tuple[int, Any], Any]


def reach(roots: Iterable[Any]) -> dict[int, Any]:
    reached: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        item = waiting.pop()
        if type(item) not in _ATOMS and id(item) not in reached:
            reached[id(item)] = item
            waiting.extend(part for _, part in parts(item))
            if isinstance(item, dict):
                waiting.extend(item)
    return reached


def state_of(reached: dict[int, Any]) -> State:
    """Holds objects by id, so it means something only while `reached` is alive."""
    state: State = {}
    for key, item in reached.items():
        state[key, "contents"] = _contents(item)
        for name, part in parts(item):
            state[key, name] = repr(part) if type(part) in (float, complex) else _mark(part)
    return state


def is_consumable(item: object) -> bool:
    return isinstance(item, Iterator) and not isinstance(item, io.IOBase)


def numpy_state_of(legacy_state: Any) -> object:
    _, key, *position = legacy_state
    return key.tobytes(), position


def _mark(part: object) -> object:
    return part if type(part) in _ATOMS else (id(part),)


def _contents(item: Any) -> object:
    if isinstance(item, torch.Tensor) and not torch.nn.parameter.is_lazy(item):
        small = item.layout is torch.strided and item.is_cpu and item.numel() <= _CHECKSUM_ELEMENTS
        return version_of(item), small and zlib.crc32(raw_bytes(item)), item.is_leaf and id(item.grad)
    if isinstance(item, np.ndarray | bytearray):
        return zlib.crc32(np.asarray(item).tobytes())
    if isinstance(item, np.random.Generator):
        return repr(item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return numpy_state_of(item.get_state())
    if isinstance(item, torch.Generator):
        return zlib.crc32(raw_bytes(item.get_state()))
    return len(item) if isinstance(item, (*_SEQUENCES, dict)) else None


def parts(item: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(item, types.FunctionType):
        yield from (("defaults", item.__defaults__), ("keywords", item.__kwdefaults__), *vars(item).items())
        yield from ((name, cell.cell_contents) for name, cell in filled_cells(item).items())
        yield from ((name, namespace[name]) for namespace, name in global_slots(item) if name in namespace)
    elif isinstance(item, types.MethodType):
        yield from (("self", item.__self__), ("function", item.__func__))
    elif isinstance(item, types.BuiltinMethodType) and not isinstance(item.__self__, types.ModuleType):
        yield "self", item.__self__
    elif isinstance(item, functools.partial):
        yield from (("function", item.func), ("args", item.args), ("keywords", item.keywords))
    elif isinstance(item, staticmethod | classmethod):
        yield "function", item.__func__
    elif isinstance(item, property):
        yield "function", item.fget
    elif isinstance(item, type):
        if _is_users(item):
            yield from ((name, part) for name, part in list(vars(item).items()) if name != "__slotnames__")
            yield from enumerate(item.__bases__)
    elif isinstance(item, dict):
        yield from (((_mark(name),), part) for name, part in list(item.items()))
    elif isinstance(item, _SEQUENCES):
        yield from enumerate(list(item))
    elif _is_instance(item):
        yield "class", type(item)
        yield from list(getattr(item, "__dict__", {}).items())
        yield from ((name, getattr(item, name, None)) for name in getattr(item, "__slots__", ()))


def filled_cells(fn: types.FunctionType) -> dict[str, types.CellType]:
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != types.CellType()}


def global_slots(fn: types.FunctionType) -> list[tuple[dict[str, Any], str]]:
    """The globals that the user's function names, and what it may name in the user's modules."""
    if not is_user_file(fn.__code__.co_filename):
        return []
    slots = [(fn.__globals__, name) for name in _names(fn.__code__, "_GLOBAL")]
    waiting = [namespace.get(name) for namespace, name in slots]
    waiting += [cell.cell_contents for cell in filled_cells(fn).values()]
    seen = set()
    while waiting:
        module = waiting.pop()
        if is_user_module(module) and module not in seen:
            seen.add(module)
            attributes = _names(fn.__code__, "_ATTR", "_METHOD") & vars(module).keys()
            slots += [(vars(module), name) for name in attributes]
            waiting += [vars(module)[name] for name in attributes]
    return slots


def is_user_module(item: object) -> bool:
    if not isinstance(item, types.ModuleType):
        return False
    return item.__name__ == "__main__" or is_user_file(vars(item).get("__file__") or "<frozen")


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType, *opcode_endings: str) -> frozenset[str]:
    own = (op.argval for op in dis.get_instructions(code) if op.opname.endswith(opcode_endings))
    inner = (_names(const, *opcode_endings) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(own).union(*inner)


def _is_users(kind: type) -> bool:
    return kind.__module__ not in sys.modules or is_user_module(sys.modules[kind.__module__])


def _is_instance(item: object) -> bool:
    """Whether the object is data whose attributes are the function's state."""
    if isinstance(item, enum.Enum | types.ModuleType | torch.Tensor):
        return False
    known = isinstance(item, torch.nn.Module | types.SimpleNamespace) or dataclasses.is_dataclass(item)
    return known or _is_users(type(item))


def is_copyable(item: object) -> bool:
    containers = (*_SEQUENCES, dict, bytearray, np.ndarray, torch.Tensor)
    callables = (types.FunctionType, types.MethodType, functools.partial)
    generators = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    return not isinstance(item, type) and (
        isinstance(item, (*containers, *callables, *generators)) or _is_instance(item)
    )
