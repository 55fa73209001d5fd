"""What a traced function is given in place of numbers and arrays, and how torch functions treat those."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from abreast_engine.errors import CaptureError, user_line
from abreast_engine.programs.graph import leaves
from abreast_engine.programs.numbers import Number, call_with_numbers, is_number
from abreast_engine.torch_private.tracing import hint

_WATCHED = {
    "tensor", "as_tensor", "asarray", "full", "numpy", "item", "__array__", "__bool__", "__set__",
    "__getitem__", "__setitem__",
}  # fmt: skip


class Array(np.ndarray[Any, Any]):
    """An array that may only be turned into a tensor, or returned.

    It must be a real array for `torch.from_numpy` to take it, and C code can read a real array unseen. So the
    function may call nothing of NumPy's, the array must come to one of those two ends, and it holds noise.
    """

    tensor: torch.Tensor
    refusals: list[CaptureError]
    accounted_for: bool

    def __getattribute__(self, name: str) -> Any:
        if name not in ("tensor", "refusals", "accounted_for", "__class__", "__dict__", "__torch_function__"):
            _refuse(self)
        return super().__getattribute__(name)


def _refuse(array: Array, *args: Any, **kwargs: Any) -> NoReturn:
    # Noted as well as raised, in case the function catches it.
    array.refusals.append(CaptureError(f"it computes with NumPy at {user_line()}"))
    raise array.refusals[0]


for _name in "array_ufunc array_function getitem setitem iter len bool int float index contains".split():  # noqa: SIM905
    setattr(Array, f"__{_name}__", _refuse)


def _taken(array: Array) -> torch.Tensor:
    array.accounted_for = True
    return array.tensor


class StandIns(TorchFunctionMode):
    def __init__(self, *, lazy_numbers: bool) -> None:
        super().__init__()
        self.lazy_numbers = lazy_numbers
        self.refusals: list[CaptureError] = []
        self._arrays: dict[int, Array] = {}  # by address

    def for_leaf(self, tensor: torch.Tensor, kind: type) -> Any:
        if kind is torch.Tensor:
            return tensor
        if kind is np.ndarray:
            return self._array(tensor)
        return Number(tensor, kind) if self.lazy_numbers else Number(tensor, kind).value()

    def tensor_at(self, address: int) -> torch.Tensor | None:
        return _taken(self._arrays[address]) if address in self._arrays else None

    def check(self, uses_numpy: bool) -> None:
        """Call when the function has returned. Raises if a stand-in was used as it may not be."""
        for refusal in self.refusals:
            raise refusal
        if any(uses_numpy or not array.accounted_for for array in self._arrays.values()):
            raise CaptureError("it computes with NumPy")

    @staticmethod
    def claim(item: Any) -> tuple[type, torch.Tensor] | None:
        """For `flatten`: the kind of leaf that a traced result stands for, and its tensor."""
        if is_number(item):
            return item.kind, item.tensor
        if isinstance(item, Array):
            return np.ndarray, _taken(item)
        if isinstance(item, torch.Tensor):
            return torch.Tensor, item
        for symbolic, kind, dtype in (
            (torch.SymInt, int, torch.int64),
            (torch.SymFloat, float, torch.float64),
        ):
            if isinstance(item, symbolic):
                return kind, torch.scalar_tensor(item, dtype=dtype)  # type: ignore[arg-type]
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) not in _WATCHED:  # a Number among the arguments looks after itself
            return func(*args, **kwargs)
        if func is torch.Tensor.__getitem__ and type(args[1]) is int:
            return func(*args)
        if func in (torch.tensor, torch.as_tensor, torch.asarray) and args and isinstance(args[0], Array):
            tensor = torch.as_tensor(_taken(args[0]), *args[1:], **kwargs)
            return tensor.clone() if func is torch.tensor else tensor
        if func is torch.Tensor.numpy:
            return self._array(args[0])
        if getattr(func, "__self__", None) is torch.Tensor.data and func.__name__ == "__set__":
            self.refusals.append(CaptureError(f"it assigns to `.data` at {user_line()}"))
            raise self.refusals[0]
        if func is torch.Tensor.__array__:
            _refuse(self._array(args[0]))
        if func is torch.Tensor.__bool__ and args[0].numel() == 1:
            return func(args[0] if args[0].dtype is torch.bool else args[0] != 0)
        if func is torch.Tensor.item and self.lazy_numbers and args[0].numel() == 1:
            scalar = args[0].detach().reshape(())
            if scalar.is_floating_point():
                return Number(scalar.to(torch.float64, copy=True), float)
            if scalar.dtype is not torch.bool and not scalar.is_complex():
                return Number(scalar.to(torch.int64, copy=True), int)
        if (
            func is torch.Tensor.__getitem__
            and (index := _scalar_index(args[1])) is not None
            and args[0].ndim
        ):
            return args[0][index[None]][0]
        if any(map(is_number, leaves((args, tuple(kwargs.values()))))):
            return call_with_numbers(func, args, kwargs)
        return func(*args, **kwargs)

    def _array(self, tensor: torch.Tensor) -> Array:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        noise = np.random.default_rng(0).integers(0, 100, [hint(size) for size in tensor.shape]).astype(dtype)
        array = noise.view(Array)
        array.tensor, array.refusals, array.accounted_for = tensor, self.refusals, False
        self._arrays[noise.ctypes.data] = array
        return array


def _scalar_index(index: Any) -> torch.Tensor | None:
    """`table[k]` would ask for k's value; as a gather it need not."""
    tensor = index.tensor if is_number(index) else index
    is_scalar = isinstance(tensor, torch.Tensor) and tensor.ndim == 0 and tensor.dtype is torch.int64
    return tensor if is_scalar else None
