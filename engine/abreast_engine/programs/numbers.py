"""Stands in for a Python number that differs between examples.

Arithmetic on it, and torch functions that take it, become tensor ops. Any other use asks for its value, which
is a guard under capture and a split under vmap.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from abreast_engine.programs.graph import leaves, map_leaves
from abreast_engine.programs.nests import NUMBER_DTYPES
from abreast_engine.rules.table import require

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "true_divide", "multiply", "divide", "subtract", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FORMS = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
# These treat a number as they would a 0-d tensor of the dtype that the number promotes to.
_WEAK_SCALAR_FUNCTIONS = {
    form.format(name)
    for name in (*_ARITHMETIC, *_COMPARISONS, "clamp", "clip", "clamp_min", "clamp_max")
    for form in _FORMS
}
_MASKED_FUNCTIONS = ("where", "masked_fill", "masked_fill_")
_WEAK_SCALAR_FUNCTIONS.update(_MASKED_FUNCTIONS)
_EXACT_DTYPES = (torch.float32, torch.float64, torch.int64)


class Number:
    __array_ufunc__ = None

    def __init__(self, tensor: torch.Tensor, kind: type) -> None:
        self.tensor = tensor  # 0-d
        self.kind = kind
        self._operands: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def value(self) -> Any:
        return self.kind(float(self.tensor) if self.tensor.is_floating_point() else int(self.tensor))

    def operand(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """Not to be changed: it is kept, since a loop uses a parameter in every round."""
        if (device, dtype) not in self._operands:
            self._operands[device, dtype] = self.tensor.to(device, dtype)
        return self._operands[device, dtype]

    def __bool__(self) -> bool:
        return bool(self.tensor != 0)

    def __hash__(self) -> int:
        raise TypeError("a stand-in for a number cannot be a key: a cache would keep it for good")

    def __neg__(self) -> Any:
        return operator.mul(self, -1)

    def __abs__(self) -> Any:
        return Number(self.tensor.abs(), self.kind) if self.tensor.is_floating_point() else abs(self.value())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_numbers(func, args, kwargs or {})


def is_number(item: object) -> bool:
    return type(item) is Number


def _plain(item: Any) -> Any:
    return item.value() if is_number(item) else item


def _kind_of(item: Any) -> type | None:
    if is_number(item):
        kind: type = item.kind
        return kind
    too_large = type(item) is int and abs(item) >= 2**31
    return type(item) if type(item) in NUMBER_DTYPES and not too_large else None


def _as_operand(item: Any, like: torch.Tensor, dtype: torch.dtype, operation: Callable[..., Any]) -> Any:
    if is_number(item):
        return item.tensor if item.tensor.dtype is dtype else item.tensor.to(dtype)
    # Given a plain number, torch may divide by way of a reciprocal, or take a root for a power.
    is_exact = dtype.is_floating_point and operation not in (operator.truediv, operator.pow)
    return item if is_exact else like.new_full((), item, dtype=dtype)


def _binary(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        operands: tuple[Any, Any] = (other, self) if reflected else (self, other)
        first, second = map(_kind_of, operands)
        if first is None or second is None:
            return operation(*map(_plain, operands))
        kind = type(operation(first(1), second(1)))
        dtype = NUMBER_DTYPES.get(kind) or NUMBER_DTYPES[type(first(1) + second(1))]
        if operation is operator.pow and not dtype.is_floating_point:
            return operation(*map(_plain, operands))
        a, b = (_as_operand(x, self.tensor, dtype, operation) for x in operands)
        result = operation(a, b)
        if kind not in NUMBER_DTYPES:
            return kind(bool(result))
        # Where Python would raise, or leave the dtype's range, the example must run alone.
        if not dtype.is_floating_point:
            require(operation(a.double(), b.double()).abs() < torch.iinfo(dtype).max // 2, "integer overflow")
        elif operation in (operator.truediv, operator.pow):
            require(result.isfinite(), "the result is not a finite float")
        return Number(result, kind)

    return method


def _on_value(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        return operation(*map(_plain, args[::-1] if reflected else args))

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", *_COMPARISONS):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), reflected=False))
    if _name not in _COMPARISONS:
        setattr(Number, f"__r{_name}__", _binary(getattr(operator, _name), reflected=True))
for _name in ("floordiv", "mod", "and", "or", "xor", "lshift", "rshift"):
    setattr(Number, f"__{_name}__", _on_value(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _on_value(getattr(operator, f"__{_name}__"), reflected=True))
_CONVERSIONS: list[Any] = [int, float, complex, repr, str, format, round, divmod]
for _operation in (*_CONVERSIONS, operator.index, operator.pos, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_operation.__name__}__", _on_value(_operation))


def call_with_numbers(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in (torch.tensor, torch.as_tensor, torch.full) and len(args) == 1 + (func is torch.full):
        return _tensor_from(func, args, kwargs)
    name, operands = getattr(func, "__name__", ""), [*args, *kwargs.values()]
    if name in _MASKED_FUNCTIONS:  # the mask takes no part in promotion
        operands = [
            item for item in operands if is_number(item) or getattr(item, "dtype", None) is not torch.bool
        ]
    tensors = [item for item in operands if isinstance(item, torch.Tensor)]
    numbers = [item for item in operands if is_number(item)]
    if (
        name in _WEAK_SCALAR_FUNCTIONS
        and len(tensors) == 1 == len(operands) - len(numbers)
        and "alpha" not in kwargs
    ):
        dtype = torch.result_type(
            tensors[0], 0.0 if any(x.tensor.is_floating_point() for x in numbers) else 0
        )
        if dtype in _EXACT_DTYPES and (dtype.is_floating_point or "pow" not in name):
            if "pow" in name:  # given the number 0.5, torch takes a root, which differs from a power there
                require(tensors[0] != -math.inf, "a power of minus infinity")
            return _call(func, args, kwargs, lambda number: number.operand(tensors[0].device, dtype))
    return _call(func, args, kwargs, Number.value)


def _call(func: Any, args: Any, kwargs: dict[str, Any], convert: Callable[[Number], Any]) -> Any:
    def change(item: Any) -> Any:
        if isinstance(item, slice):
            return slice(*map(_plain, (item.start, item.stop, item.step)))
        return convert(item) if is_number(item) else item

    return func(*map_leaves(change, args), **{name: map_leaves(change, arg) for name, arg in kwargs.items()})


def _tensor_from(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # With zeros in the numbers' places, torch itself decides the shape, dtype and device.
    blank = _call(func, args, kwargs, lambda number: number.kind(0))
    only_data = not any(map(is_number, leaves(args[:-1]))) and all(map(_kind_of, leaves(args[-1])))
    if blank.dtype not in _EXACT_DTYPES or blank.requires_grad or not only_data:
        return _call(func, args, kwargs, Number.value)

    def fill(data: Any) -> Any:
        if isinstance(data, list | tuple):
            return torch.stack([fill(item) for item in data])
        return data.tensor.to(blank) if is_number(data) else blank.new_full((), data)

    return fill(args[-1]).expand_as(blank).clone(memory_format=torch.contiguous_format)
