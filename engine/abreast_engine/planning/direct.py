"""The "loop" tier, which is the function itself; and the writes to arguments that a program stands in for."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.planning.blocks import ARRAYS, Block
from abreast_engine.programs import nests
from abreast_engine.programs.capture import device_of
from abreast_engine.programs.indices import sparing_the_gpu
from abreast_engine.torch_private.nests import tree_flatten, tree_unflatten


class Failure:
    """Holds what a function raised, which an exception that it returned must not be taken for."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def call_directly(fn: Callable[..., Any], arguments: Any, home: torch.device | None, with_grad: bool) -> Any:
    """With a `home`, the arguments are moved there and the result is moved back."""
    origin = None
    if home is not None:
        leaves, structure = tree_flatten(arguments)
        origin = device_of([leaf for leaf in leaves if isinstance(leaf, Tensor)])
        if origin != home:
            arguments = tree_unflatten(
                [x.to(home) if isinstance(x, Tensor) else x for x in leaves], structure
            )
    try:
        with torch.set_grad_enabled(with_grad), sparing_the_gpu():
            result = fn(*arguments)
    except Exception as error:
        return Failure(error)
    leaves, structure = tree_flatten(result)
    return tree_unflatten([_owned(leaf, origin) for leaf in leaves], structure)


def _owned(leaf: Any, device: torch.device | None) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().to(device or leaf.device)  # not every layout has `to(copy=True)`
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def land_writes(
    writes: Sequence[tuple[list[int], Block]], count: int, leaves_at: Callable[[int], Sequence[Any]]
) -> bool:
    """Copies changed arguments back. False if some share memory: then only the order of a loop is right."""
    arrays = [leaf for row in range(count) for leaf in leaves_at(row) if isinstance(leaf, ARRAYS)]
    spans = sorted(_span(nests.as_tensor(array)) for array in arrays if 0 not in array.shape)
    if any(later[0] <= earlier[1] for earlier, later in itertools.pairwise(spans)):
        return False
    with torch.no_grad():
        for positions, block in writes:
            for index, row in enumerate(block.rows.tolist()):
                for position, changed in zip(positions, block.example(index), strict=True):
                    target = leaves_at(row)[position]
                    target[...] = changed if isinstance(target, Tensor) else changed.numpy(force=True)
    return True


def _span(tensor: Tensor) -> tuple[int, int]:
    """The addresses of the first and last elements."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize
