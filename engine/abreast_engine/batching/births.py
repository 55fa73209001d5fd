"""Lets a function write batched values into a tensor that it made from unbatched ones.

The level notes which op made each such tensor, and where. At the write, it marks that origin and runs the
function again. This time the tensor is batched from birth.
"""

import os
import sys
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.level import Level
from abreast_engine.batching.tensor import broadcast, memory_of
from abreast_engine.torch_private.ops import Op

# Once this many origins of an op are marked, all are, or the function would run again for each.
_ORIGINS_TOLD_APART = 3
_ENGINE = os.path.dirname(os.path.dirname(__file__))
_LIFT = torch.ops.aten.lift_fresh.default


def noted(level: Level, op: Op, result: Any) -> Any:
    """Notes the origin of an op's new, unbatched results, and batches those that are marked."""
    if isinstance(result, list | tuple):
        return type(result)([noted(level, op, item) for item in result])
    if level.alone or not isinstance(result, Tensor) or result.layout != torch.strided or result.is_nested:
        return result
    if op is _LIFT and not level.call.traced and not result.untyped_storage().resizable():
        level.made.pop(memory_of(result), None)  # NumPy's memory, which may be from outside
        return result
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_ENGINE):
        frame = frame.f_back
    origin = frame.f_code.co_filename, frame.f_lineno, result.shape
    marked = level.call.births.get(op) if level.call.births else None
    if marked and (len(marked) >= _ORIGINS_TOLD_APART or str(origin) in marked):  # sizes may be symbolic
        with level.outside():
            return broadcast(result, level)
    level.made[memory_of(result)] = op, origin
    return result


def batch_from_birth(level: Level, op: object, target: Tensor) -> None:
    """Ends this run, in which `op` was to write each example's value into the unbatched `target`."""
    origin = level.made.get(memory_of(target))
    if origin is None:
        level.refuse(
            op,
            "it writes a batched value in place into a shared tensor from outside the function",
            "Write into a clone made inside the function, or pass the tensor as a batched argument",
        )
    level.call.births.setdefault(origin[0], set()).add(str(origin[1]))
    level.run_again()
